"""Classes that take the place of those of scipy and scikit-learn. Import the one that you need."""
