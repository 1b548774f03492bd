"""`fastlook bench`: the reference job, its figures, and its peers."""
