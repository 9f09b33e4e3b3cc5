"""Our own chunk files: from checked samples to columns, and from columns to a file."""
