"""stepstream beside its peers. The `with_*` modules run in the peers' venvs, which have no stepstream."""
