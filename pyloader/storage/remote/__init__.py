"""Object stores and web servers: listing, downloading with retries, and publishing."""
