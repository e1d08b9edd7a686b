//! Requests to the hub, with redirects that keep the token from every other host.

use std::sync::Arc;

use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::name::{is_commit, is_word};
use crate::{Cause, Name, Settings};

const MAX_REDIRECTS: usize = 10;

/// What the hub says of a file.
pub struct Remote {
    pub url: String,
    pub commit: String,
    /// The blob's name: a hash of its bytes, on the real hub.
    pub etag: String,
    pub size: Option<u64>,
}

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        // rustls deprecates ring for its lack of post-quantum key exchange.
        #[allow(deprecated)]
        let ciphers = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(ciphers));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(settings.proxy.clone())
            .user_agent(concat!("coreloom/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(settings.patience))
            .timeout_connect(Some(settings.patience))
            .timeout_per_read(Some(settings.patience));
        let agent = config.build().new_agent();
        Self { agent, settings }
    }

    /// Asks for a file's commit, tag and size.
    pub fn describe(&self, name: &Name) -> Result<Remote, Cause> {
        let url = name.url(&self.settings.endpoint);
        // The hub describes a large file in its redirect; the store behind has tags of its own.
        let described = |response: &_| header(response, "x-linked-etag").is_some();
        let response = self.follow(Method::HEAD, &url, 0, described)?;
        let etag = header(&response, "x-linked-etag").or(header(&response, "etag"));
        let etag = etag.map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        let (Some(etag), Some(commit)) = (etag.filter(|tag| is_word(tag)), commit) else {
            return Err(Cause::Answer(format!(
                "{} does not answer as the hub does, with a valid ETag and X-Repo-Commit; \
                 check HF_ENDPOINT and any proxy",
                self.settings.endpoint
            )));
        };
        let length = header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or(length);
        Ok(Remote {
            url,
            commit: commit.into(),
            etag: etag.into(),
            size: size.and_then(|size| size.parse().ok()),
        })
    }

    /// Asks for a file's bytes from `offset` on. Only with status 206 do they start there.
    pub fn get(&self, remote: &Remote, offset: u64) -> Result<Response<Body>, Cause> {
        self.follow(Method::GET, &remote.url, offset, |_| false)
    }

    fn follow(
        &self,
        method: Method,
        url: &str,
        offset: u64,
        is_enough: impl Fn(&Response<Body>) -> bool,
    ) -> Result<Response<Body>, Cause> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(method.clone(), &url, offset)?;
            let status = response.status();
            match header(&response, "location").filter(|_| status.is_redirection()) {
                Some(_) if is_enough(&response) => return Ok(response),
                Some(location) => url = resolve(&url, location),
                None if status.is_success() => return Ok(response),
                None => return Err(self.refusal(&url, &response)),
            }
        }
        Err(Cause::Answer("the server redirects without end".into()))
    }

    fn send(&self, method: Method, url: &str, offset: u64) -> Result<Response<Body>, Cause> {
        let Some(host) = origin(url) else {
            return Err(Cause::Answer(format!(
                "{url} is no http:// or https:// address; check HF_ENDPOINT"
            )));
        };
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = &self.settings.token
            && origin(&self.settings.endpoint).as_ref() == Some(&host)
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let request = request.body(()).map_err(ureq::Error::from);
        let response = request.and_then(|request| self.agent.run(request));
        response.map_err(|error| Cause::Network { host, error })
    }

    fn refusal(&self, url: &str, response: &Response<Body>) -> Cause {
        let status = response.status();
        let meaning = match (header(response, "x-error-code"), status.as_u16()) {
            (Some("EntryNotFound"), _) => ": the repository has no such file",
            (Some("RevisionNotFound"), _) => ": the repository has no such revision",
            (Some("GatedRepo"), _) => {
                ": the repository is gated; accept its terms on the hub, and set HF_TOKEN"
            }
            (Some("RepoNotFound"), _) | (_, 401 | 403) => match self.settings.token {
                Some(_) => ": there is no such repository, or HF_TOKEN may not read it",
                None => ": there is no such repository, or it is private and needs HF_TOKEN",
            },
            (_, 404) => ": there is no such repository, revision or file",
            (_, 429 | 500..) => "; try again later",
            _ => "",
        };
        let host = origin(url).unwrap_or_default();
        Cause::Answer(format!("{host} answered {status}{meaning}"))
    }
}

fn header<'r>(response: &'r Response<Body>, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port of an absolute address.
fn origin(url: &str) -> Option<String> {
    let url: Uri = url.parse().ok()?;
    Some(format!("{}://{}", url.scheme()?, url.authority()?))
}

/// The address that a `Location` header in the answer to `base` stands for.
fn resolve(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let start = if location.starts_with("//") {
        base[..base.find("//").unwrap_or(0)].to_owned()
    } else if location.starts_with('/') {
        origin(base).unwrap_or_default()
    } else if origin(location).is_some() {
        String::new()
    } else {
        base[..=base.rfind('/').unwrap_or(0)].to_owned()
    };
    start + location
}

#[cfg(test)]
mod tests {
    #[test]
    fn locations_of_every_kind_are_resolved() {
        for (location, expected) in [
            ("http://b/x?y=1", "http://b/x?y=1"),
            ("//b/x", "https://b/x"),
            ("/x", "https://a:1/x"),
            ("x", "https://a:1/p/x"),
        ] {
            assert_eq!(super::resolve("https://a:1/p/q?r=/s", location), expected);
        }
    }
}
