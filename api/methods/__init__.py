"""CBNS, Prob-NMN, MAC and their presets."""
