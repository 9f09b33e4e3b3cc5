"""What each field becomes in a batch."""
