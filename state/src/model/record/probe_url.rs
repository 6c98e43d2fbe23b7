//! The text of a readiness probe, and what it addresses once its `${…}` references are filled in.
//!
//! The text is split into its parts first, and each part is filled in alone. So no value can change the structure.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
};

use serde::{Deserialize, Serialize};

const MAX_TEXT_BYTES: usize = 512;
/// With its references filled in.
const MAX_PATH_BYTES: usize = 2048;
const HTTP_PORT: &str = "80";

/// What follows the name of the setting in a refusal.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProbeUrlError {
    #[error("is longer than {MAX_TEXT_BYTES} bytes")]
    TooLong,
    #[error("must start with http:// or tcp://, as in \"http://127.0.0.1:8080/health\"")]
    Scheme,
    #[error("has a \"${{\" with no name and \"}}\" after it")]
    OpenReference,
    #[error("has the host {0:?}; use localhost or an IP address of the node, such as 127.0.0.1 or [::1]")]
    Host(String),
    #[error("has the port {0:?}; use a number from 1 to 65535")]
    Port(String),
    #[error("needs a port, as in \"tcp://127.0.0.1:5432\"")]
    NoPort,
    #[error("has a path, which a TCP probe cannot use; remove it, or use http://")]
    TcpPath,
    #[error("has {0:?} in its path; percent-encode it")]
    PathCharacter(char),
    #[error("has \".\" or \"..\" as a segment of its path; give the path without them")]
    DotSegment,
    #[error("has a path of more than {MAX_PATH_BYTES} bytes")]
    PathTooLong,
    #[error("refers to ${{{0}}}, which has no value on this node")]
    NoValue(String),
}

/// A probe's text, split into its parts.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbeUrl<'a> {
    host: Template<'a>,
    port: Template<'a>,
    /// With the query. `None` for a TCP probe.
    path: Option<Template<'a>>,
}

/// What one allocation's probe connects to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeTarget {
    pub address: SocketAddr,
    /// With the query. `None` for a TCP probe.
    pub path: Option<String>,
}

impl fmt::Display for ProbeTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.path {
            Some(path) => write!(f, "http://{}{path}", self.address),
            None => write!(f, "tcp://{}", self.address),
        }
    }
}

impl<'a> ProbeUrl<'a> {
    /// Refuses all that is wrong whatever the references stand for.
    pub fn parse(text: &'a str) -> Result<Self, ProbeUrlError> {
        if text.len() > MAX_TEXT_BYTES {
            return Err(ProbeUrlError::TooLong);
        }
        let (scheme, rest) = text.split_once("://").ok_or(ProbeUrlError::Scheme)?;
        let (authority, path) = rest.split_at(find_literal(rest, &['/', '?']).unwrap_or(rest.len()));
        let (host, port) = split_authority(authority)?;
        let (port, path) = match scheme {
            "http" => (port.unwrap_or(HTTP_PORT), Some(path)),
            "tcp" if path.is_empty() => (port.ok_or(ProbeUrlError::NoPort)?, None),
            "tcp" => return Err(ProbeUrlError::TcpPath),
            _ => return Err(ProbeUrlError::Scheme),
        };
        let url = Self {
            host: Template::parse(host)?,
            port: Template::parse(port)?,
            path: path.map(Template::parse).transpose()?,
        };
        url.check_literals()?;
        Ok(url)
    }

    fn check_literals(&self) -> Result<(), ProbeUrlError> {
        let is_of_address = |c: char| c.is_ascii_hexdigit() || c == '.' || c == ':';
        if self.host.references().next().is_none() {
            parse_host(self.host.text)?;
        } else if !self.host.literal_chars().all(is_of_address) {
            return Err(ProbeUrlError::Host(self.host.text.into()));
        }
        if self.port.references().next().is_none() {
            parse_port(self.port.text)?;
        } else if !self.port.literal_chars().all(|c| c.is_ascii_digit()) {
            return Err(ProbeUrlError::Port(self.port.text.into()));
        }
        if let Some(path) = &self.path {
            checked_path(path.fill(|_| Some("x".into()))?)?;
        }
        Ok(())
    }

    /// The names between `${` and `}`.
    pub fn references(&self) -> impl Iterator<Item = &'a str> {
        [&self.host, &self.port].into_iter().chain(&self.path).flat_map(Template::references)
    }

    pub fn resolve(&self, value_of: impl Fn(&str) -> Option<String>) -> Result<ProbeTarget, ProbeUrlError> {
        let host = parse_host(&self.host.fill(&value_of)?)?;
        let port = parse_port(&self.port.fill(&value_of)?)?;
        let encoded_value_of = |name: &str| value_of(name).map(|value| percent_encoded(&value));
        let path = match &self.path {
            Some(path) => Some(checked_path(path.fill(encoded_value_of)?)?),
            None => None,
        };
        Ok(ProbeTarget { address: SocketAddr::new(host, port), path })
    }
}

/// One part of the text.
#[derive(Clone, Debug, PartialEq)]
struct Template<'a> {
    text: &'a str,
    pieces: Vec<Piece<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Piece<'a> {
    Literal(&'a str),
    Reference(&'a str),
}

impl<'a> Template<'a> {
    fn parse(text: &'a str) -> Result<Self, ProbeUrlError> {
        let mut parts = text.split("${");
        let mut pieces = vec![Piece::Literal(parts.next().unwrap_or_default())];
        for part in parts {
            let (name, literal) = part.split_once('}').ok_or(ProbeUrlError::OpenReference)?;
            if name.is_empty() {
                return Err(ProbeUrlError::OpenReference);
            }
            pieces.extend([Piece::Reference(name), Piece::Literal(literal)]);
        }
        Ok(Self { text, pieces })
    }

    fn references(&self) -> impl Iterator<Item = &'a str> {
        self.pieces.iter().filter_map(|piece| match piece {
            Piece::Reference(name) => Some(*name),
            Piece::Literal(_) => None,
        })
    }

    fn literal_chars(&self) -> impl Iterator<Item = char> {
        self.pieces.iter().flat_map(|piece| match piece {
            Piece::Literal(text) => text.chars(),
            Piece::Reference(_) => "".chars(),
        })
    }

    fn fill(&self, value_of: impl Fn(&str) -> Option<String>) -> Result<String, ProbeUrlError> {
        let mut filled = String::new();
        for piece in &self.pieces {
            match *piece {
                Piece::Literal(text) => filled += text,
                Piece::Reference(name) => {
                    filled += &value_of(name).ok_or_else(|| ProbeUrlError::NoValue(name.into()))?;
                }
            }
        }
        Ok(filled)
    }
}

/// Where the first of these characters is, outside of any reference.
fn find_literal(text: &str, wanted: &[char]) -> Option<usize> {
    let mut is_in_reference = false;
    for (at, character) in text.char_indices() {
        if is_in_reference {
            is_in_reference = character != '}';
        } else if text[at..].starts_with("${") {
            is_in_reference = true;
        } else if wanted.contains(&character) {
            return Some(at);
        }
    }
    None
}

/// The host without its brackets, and the port if there is one.
fn split_authority(authority: &str) -> Result<(&str, Option<&str>), ProbeUrlError> {
    let bad_host = || ProbeUrlError::Host(authority.into());
    if find_literal(authority, &['@']).is_some() {
        return Err(bad_host());
    }
    let (host, rest) = match authority.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']').ok_or_else(bad_host)?,
        None => authority.split_at(find_literal(authority, &[':']).unwrap_or(authority.len())),
    };
    if host.is_empty() {
        return Err(bad_host());
    }
    if rest.is_empty() {
        return Ok((host, None));
    }
    Ok((host, Some(rest.strip_prefix(':').ok_or_else(bad_host)?)))
}

/// No name is looked up, since the answer could be any machine.
fn parse_host(text: &str) -> Result<IpAddr, ProbeUrlError> {
    if text == "localhost" {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let bad_host = || ProbeUrlError::Host(text.chars().take(MAX_TEXT_BYTES).collect());
    let address = text.parse::<IpAddr>().map_err(|_| bad_host())?.to_canonical();
    if address.is_unspecified() || address.is_multicast() {
        return Err(bad_host());
    }
    Ok(address)
}

fn parse_port(text: &str) -> Result<u16, ProbeUrlError> {
    let has_only_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    match text.parse::<NonZeroU16>() {
        Ok(port) if has_only_digits => Ok(port.get()),
        _ => Err(ProbeUrlError::Port(text.chars().take(MAX_TEXT_BYTES).collect())),
    }
}

/// The path and query as they go into a request line.
fn checked_path(mut path: String) -> Result<String, ProbeUrlError> {
    if !path.starts_with('/') {
        path.insert(0, '/');
    }
    if path.len() > MAX_PATH_BYTES {
        return Err(ProbeUrlError::PathTooLong);
    }
    if let Some(character) = path.chars().find(|c| !c.is_ascii_graphic() || *c == '#') {
        return Err(ProbeUrlError::PathCharacter(character));
    }
    let before_query = path.split('?').next().unwrap_or_default();
    if before_query.split('/').any(|segment| matches!(segment, "." | "..")) {
        return Err(ProbeUrlError::DotSegment);
    }
    Ok(path)
}

fn percent_encoded(value: &str) -> String {
    let mut encoded = String::new();
    for byte in value.bytes() {
        if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
            encoded.push(byte.into());
        } else {
            encoded += &format!("%{byte:02X}");
        }
    }
    encoded
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{ProbeUrlError::*, *};

    fn resolved(text: &str, value: &str) -> Result<String, ProbeUrlError> {
        let target = ProbeUrl::parse(text)?.resolve(|name| (name != "missing").then(|| value.into()))?;
        Ok(target.to_string())
    }

    #[test]
    fn a_sound_text_gives_its_target() {
        let cases = [
            ("http://127.0.0.1:8080/health?deep=1", "", "http://127.0.0.1:8080/health?deep=1"),
            ("http://localhost", "", "http://127.0.0.1:80/"),
            ("http://localhost?a", "", "http://127.0.0.1:80/?a"),
            ("tcp://[::1]:5432", "", "tcp://[::1]:5432"),
            ("tcp://[::ffff:127.0.0.1]:1", "", "tcp://127.0.0.1:1"),
            ("tcp://127.0.0.${a}:80${a}", "7", "tcp://127.0.0.7:807"),
            ("tcp://${meta.a:b/c}:1", "::1", "tcp://[::1]:1"),
            ("http://localhost/${a}", "a/b?c#d\r\n", "http://127.0.0.1:80/a%2Fb%3Fc%23d%0D%0A"),
        ];
        for (text, value, expected) in cases {
            assert_eq!(resolved(text, value).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_mistake_in_the_text_needs_no_node_to_be_found() {
        let cases = [
            ("", Scheme),
            ("127.0.0.1:80", Scheme),
            ("https://127.0.0.1", Scheme),
            ("${scheme}://127.0.0.1", Scheme),
            ("http://", Host("".into())),
            ("http://db.test/", Host("db.test".into())),
            ("http://${a}.test/", Host("${a}.test".into())),
            ("http://a:b@127.0.0.1/", Host("a:b@127.0.0.1".into())),
            ("http://0.0.0.0/", Host("0.0.0.0".into())),
            ("http://[::1", Host("[::1".into())),
            ("http://localhost:0", Port("0".into())),
            ("http://localhost:+1", Port("+1".into())),
            ("http://localhost:65536", Port("65536".into())),
            ("http://localhost:x${a}", Port("x${a}".into())),
            ("tcp://localhost", NoPort),
            ("tcp://localhost:1/a", TcpPath),
            ("http://localhost/a b", PathCharacter(' ')),
            ("http://localhost/a/../b", DotSegment),
            ("http://localhost:${a", OpenReference),
            ("http://localhost/${}", OpenReference),
        ];
        for (text, expected) in cases {
            assert_eq!(ProbeUrl::parse(text), Err(expected), "{text}");
        }
    }

    #[test]
    fn a_value_stays_within_its_part() {
        let cases = [
            ("http://${a}:80/", "127.0.0.1:81/x?", Host("127.0.0.1:81/x?".into())),
            ("http://localhost:${a}/", "80@db.test", Port("80@db.test".into())),
            ("http://localhost/a/${a}/b", "..", DotSegment),
            ("http://localhost/${a}", &"x".repeat(MAX_PATH_BYTES), PathTooLong),
            ("http://localhost/${missing}", "", NoValue("missing".into())),
        ];
        for (text, value, expected) in cases {
            assert_eq!(resolved(text, value), Err(expected), "{text}");
        }
    }

    proptest! {
        #[test]
        fn no_text_panics(rest in r"(\$\{|[}\[\]:/?@é1.]|localhost){0,12}", value in ".{0,8}") {
            let _ = resolved(&format!("http://{rest}"), &value);
        }
    }
}
