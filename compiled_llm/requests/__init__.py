"""What users hand an engine, and what they get back."""
