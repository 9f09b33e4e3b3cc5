"""From the host to the device."""
