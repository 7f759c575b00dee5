"""Predicting what a user does with an item, from their history."""
