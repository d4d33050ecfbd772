//! What an error of `object_store` means. This is the only file that reads the text of one.
//!
//! The library keeps the type that holds a status to itself. Its own retries cannot replace ours: they tell nobody of an
//! outage, cannot be broken off, and would go on writing after a lock is lost. A test holds it to its wording.

use std::sync::LazyLock;

use anyhow::anyhow;
use object_store::{Error, Result};
use regex::Regex;

const RANGE_NOT_SATISFIABLE: u16 = 416;

#[derive(Debug, PartialEq)]
pub enum ErrorKind {
    /// No answer, or one that asks for patience.
    Outage,
    Refusal,
    /// Trying again cannot help.
    Final,
}

pub fn status(error: &Error) -> Option<u16> {
    error.to_string().split_once("status code: ")?.1.get(..3)?.parse().ok()
}

pub fn error_kind(error: &Error) -> ErrorKind {
    match (error, status(error)) {
        (Error::InvalidPath { .. } | Error::NotSupported { .. } | Error::NotImplemented { .. }, _) => ErrorKind::Final,
        (_, Some(408 | 429 | 500 | 502..)) => ErrorKind::Outage,
        (Error::Generic { .. }, None)
            if !["redirect", "non-partial"].iter().any(|word| error.to_string().contains(word)) =>
        {
            ErrorKind::Outage
        }
        _ => ErrorKind::Refusal,
    }
}

/// A server's answer may quote the request, credentials and all, so only its code and message are kept.
pub fn explain(error: &(dyn std::error::Error + 'static), secrets: &[String]) -> String {
    static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            r"status code: (\d{3}[^:]*)|error response",
            r"<(?:Code|Message)>([^<]*)<",
            r"://[^/@\s]*@",
            r"Error performing (\w+ \S+) in .*? - ",
        ]
        .map(|text| Regex::new(text).expect("a valid pattern"))
    });
    let [answer, field, password, timing] = &*PATTERNS;
    let mut text = error.to_string();
    if let Some(found) = answer.captures(&text) {
        let fields = field.captures_iter(&text).filter_map(|found| found.get(1));
        text = Vec::from_iter(found.get(1).into_iter().chain(fields).map(|part| part.as_str().trim_end_matches('.')))
            .join(": ");
    } else {
        if let Some(found) = timing.captures(&text) {
            text = format!("{}: {}", &found[1], &text[found.get_match().end()..]);
        }
        let cause = std::iter::successors(error.source(), |error| error.source()).last().map(ToString::to_string);
        if let Some(cause) = cause.filter(|cause| !error.to_string().contains(cause)) {
            text = format!("{text}: {cause}");
        }
    }
    let mut text = password.replace_all(&text, "://").into_owned();
    for secret in secrets {
        text = text.replace(secret, "[hidden]");
    }
    text
}

pub fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error @ Error::NotFound { .. }) if !error.to_string().contains("NoSuchBucket") => Ok(None),
        result => result.map(Some),
    }
}

/// The server says so with a status. Where it only sends nothing, `object_store` says so in its message.
pub fn is_past_the_end(error: &Error) -> bool {
    let text = error.to_string();
    status(error) == Some(RANGE_NOT_SATISFIABLE)
        || text.contains("Wanted range starting")
        || text.contains("non-partial response")
}

/// `object_store` reads two of Google's types of credentials, and calls a file of any other type undecodable.
pub fn name_credential_type(error: object_store::Error) -> anyhow::Error {
    let text = error.to_string();
    let Some(kind) = text.split_once("unknown variant `").and_then(|(_, rest)| rest.split('`').next()) else {
        return error.into();
    };
    anyhow!(
        "Google credentials of type {kind} are not supported. Use a service account's key, the instance's account, or \
         `gcloud auth application-default login` without impersonation"
    )
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use object_store::aws::AmazonS3Builder;
    use object_store::{ObjectStoreExt, RetryConfig};

    use super::*;

    /// The library's error for a ranged read that a server on the loopback interface answers so.
    fn error_for(status: u16, headers: &'static str) -> Error {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            BufReader::new(&stream).lines().map_while(std::io::Result::ok).find(String::is_empty);
            write!(stream, "HTTP/1.1 {status} X\r\n{headers}Content-Length: 0\r\n\r\n").unwrap();
        });
        let _installed_already = crate::http::crypto_provider().install_default();
        let store = AmazonS3Builder::new().with_bucket_name("b").with_endpoint(endpoint).with_allow_http(true);
        let store = store.with_skip_signature(true).with_retry(RetryConfig { max_retries: 0, ..Default::default() });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(store.build().unwrap().get_range(&"key".into(), 0..1)).unwrap_err()
    }

    #[test]
    fn the_library_still_words_its_errors_as_they_are_read() {
        assert_eq!([400, 403, 503].map(|code| status(&error_for(code, ""))), [400, 403, 503].map(Some));
        assert_eq!(error_kind(&error_for(301, "")), ErrorKind::Refusal);
        assert!(is_past_the_end(&error_for(416, "")));
        assert!(is_past_the_end(&error_for(200, "ETag: 1\r\n")));
        assert!(is_past_the_end(&error_for(206, "ETag: 1\r\nContent-Range: bytes 0-0/0\r\n")));
    }

    fn generic(message: &str) -> Error {
        Error::Generic { store: "S3", source: message.into() }
    }

    #[test]
    fn an_answer_is_shown_without_what_it_quotes() {
        let answer = "Error performing GET http://me:pw@host/b - Server returned non-2xx status code: 403 Forbidden: <Error>\
                      <Code>SignatureDoesNotMatch</Code><Message>No, AKIA1.</Message><Request>token:abc</Request></Error>";
        assert_eq!(explain(&generic(answer), &["AKIA1".into()]), "403 Forbidden: SignatureDoesNotMatch: No, [hidden]");
        let silence = "Error performing GET http://me:pw@host/b in 3ms, after 2 retries - refused";
        assert_eq!(explain(&generic(silence), &[]), "GET http://host/b: refused");
    }

    #[test]
    fn only_a_busy_or_silent_store_is_waited_for_without_end() {
        let of = |code: u16| error_kind(&generic(&format!("Server returned non-2xx status code: {code} Words: ")));
        assert!([408, 429, 500, 503].map(of).iter().all(|kind| *kind == ErrorKind::Outage));
        assert!([400, 403, 404, 501].map(of).iter().all(|kind| *kind == ErrorKind::Refusal));
        assert_eq!(error_kind(&generic("HTTP error: error sending request")), ErrorKind::Outage);
    }
}
