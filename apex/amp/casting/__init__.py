"""Which op runs in which precision, and the casts that make it so."""
