//! ACL tokens from the environment or a file.

/// `None` if there is only white space.
pub fn checked_token(text: &str) -> anyhow::Result<Option<String>> {
    let token = text.trim();
    anyhow::ensure!(
        token.bytes().all(|byte| byte.is_ascii_graphic()),
        "a token must be printable ASCII with no spaces, such as a Secret ID"
    );
    Ok((!token.is_empty()).then(|| token.into()))
}

pub fn token_from_env() -> anyhow::Result<Option<String>> {
    checked_token(&std::env::var("NOMAD_TOKEN").unwrap_or_default())
        .map_err(|error| error.context("NOMAD_TOKEN is wrong"))
}
