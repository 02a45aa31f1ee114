"""The lesson files. In a checkout each is a link into its lesson's folder."""
