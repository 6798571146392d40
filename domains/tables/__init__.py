"""A user's own data, as tables of questions and objects."""
