"""Files from which a stopped run resumes."""
