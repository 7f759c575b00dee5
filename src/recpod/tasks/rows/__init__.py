"""Predicting the label of a row of features."""
