"""ArviZ, diagnostics, comparisons and plots. Their libraries load on first use."""
