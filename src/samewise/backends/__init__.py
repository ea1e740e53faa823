"""The runners: each implements `samewise.plan.Runner`."""
