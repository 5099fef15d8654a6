"""From a divergence to a finding with a cause and a verified fix."""
