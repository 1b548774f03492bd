"""`fastlook batch`: many images in, one resumable results file out."""
