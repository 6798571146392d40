"""Networks between questions and programs."""
