"""Parts of one's own: registering them, checking them, and noticing when they change."""
