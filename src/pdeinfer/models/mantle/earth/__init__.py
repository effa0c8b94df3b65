"""What a [mantle] section states: geometry, Earth data, names and plate motions. No flow is computed here."""
