"""From the stated strong form to a weak form. Symbolic only, so that `check` stays quick."""
