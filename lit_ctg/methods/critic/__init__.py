"""CriticControl (Kim et al., Findings of ACL 2023): a small critic steers a frozen model."""
