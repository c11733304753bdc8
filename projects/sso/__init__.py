"""Single sign-on: who an OpenID provider's visitor is, and the rules that give them memberships."""
