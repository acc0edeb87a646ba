"""Labels impressions with their clicks."""
