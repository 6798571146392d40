"""Networks that reason on a feature map: neural modules, and MAC's cell."""
