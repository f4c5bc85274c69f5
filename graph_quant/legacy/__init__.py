"""Opens what earlier releases stored, by turning it into today's forms."""
