//! Requests to the hub.
//!
//! The `hf-hub` crate does not serve. Its version 1 has no timeouts and brings seventy crates for a second protocol.
//! Its version 0.5 has none either, and ignores the system's certificates.

use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use dawnwatch_storage::http::client_config;
use ureq::http::{Method, Request, Response};
use ureq::{Agent, Body};
use url::Url;

use super::environment;

const MAX_REDIRECTS: usize = 10;
const RETRIES: usize = 2;
const RETRY_PAUSE: Duration = Duration::from_millis(500);
/// On the hub's redirect to a large file's host, this names the file's content.
pub const LINKED_ETAG: &str = "x-linked-etag";

/// The hub could not be asked. The model itself may be in order.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(pub String);

pub fn unreachable(cause: impl Into<Error>) -> Error {
    cause.into().context(Unreachable("the request failed (try again, or check the network and HF_ENDPOINT)".into()))
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub struct Client {
    agent: Agent,
    endpoint: Url,
    token: Option<String>,
}

impl Client {
    pub fn new(timeout: Duration) -> Result<Self> {
        let endpoint = Url::parse(&(environment::endpoint() + "/")).ok().filter(Url::has_host);
        Ok(Self {
            agent: client_config(timeout).max_redirects(0).http_status_as_error(false).build().into(),
            endpoint: endpoint.context("HF_ENDPOINT is not of the form https://HOST")?,
            token: environment::token(),
        })
    }

    /// `None` if the hub has nothing at `path`. A `HEAD` stops at the redirect that describes a large file.
    pub fn request(&self, method: Method, path: &str) -> Result<Option<Response<Body>>> {
        let mut url = self.endpoint.join(&format!("./{path}"))?;
        for _ in 0..=MAX_REDIRECTS {
            let is_hub = url.origin() == self.endpoint.origin();
            let response = self.send(&method, &url, self.token.as_deref().filter(|_| is_hub))?;
            match response.status().as_u16() {
                200 => return Ok(Some(response)),
                301..=308 if method == Method::HEAD && header(&response, LINKED_ETAG).is_some() => {
                    return Ok(Some(response));
                }
                301..=308 if let Some(location) = header(&response, "location") => url = url.join(location)?,
                404 => return Ok(None),
                401 | 403 if is_hub => bail!("it does not exist, or is private; check its name, or set HF_TOKEN"),
                _ => bail!("{} answers {}; try again", url.host_str().unwrap_or_default(), response.status()),
            }
        }
        bail!("the hub redirects without end; check HF_ENDPOINT")
    }

    /// Tries again if the server is busy or the connection breaks.
    fn send(&self, method: &Method, url: &Url, token: Option<&str>) -> Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(url.as_str());
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).context("the token or the address has an odd character; check HF_TOKEN")?;
        let mut outcome = self.agent.run(request.clone());
        for _ in 0..RETRIES {
            match &outcome {
                Ok(response) if matches!(response.status().as_u16(), 408 | 429 | 500..) => {}
                Err(ureq::Error::Io(_)) => {}
                _ => break,
            }
            std::thread::sleep(RETRY_PAUSE);
            outcome = self.agent.run(request.clone());
        }
        outcome.map_err(unreachable)
    }
}
