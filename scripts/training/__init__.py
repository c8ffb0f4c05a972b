"""The data loading and model fitting behind train_text.py."""
