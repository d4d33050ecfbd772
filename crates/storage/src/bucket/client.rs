//! Requests that outlast an outage, and whose errors can be shown.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures_util::StreamExt;
use object_store::{Error, ObjectStore};
use regex::Regex;
use tokio::runtime::Runtime;

use super::address::{Address, Service};
use super::connect;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long to try a store that has never answered, or that refuses what it used to allow, as one may while it starts.
const SHORT_PATIENCE: Duration = Duration::from_secs(60);
const REMINDER: Duration = Duration::from_secs(300);

static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build());

#[derive(Debug, PartialEq)]
enum Trouble {
    /// No answer, or one that asks for patience.
    Outage,
    Refusal,
    /// Trying again cannot help.
    Final,
}

/// `object_store` keeps the status to itself, except in its messages.
pub fn status(error: &Error) -> Option<u16> {
    error.to_string().split_once("status code: ")?.1.get(..3)?.parse().ok()
}

fn trouble(error: &Error) -> Trouble {
    match (error, status(error)) {
        (Error::InvalidPath { .. } | Error::NotSupported { .. } | Error::NotImplemented { .. }, _) => Trouble::Final,
        (_, Some(408 | 429 | 500 | 502..)) => Trouble::Outage,
        (Error::Generic { .. }, None)
            if !["redirect", "non-partial"].iter().any(|word| error.to_string().contains(word)) =>
        {
            Trouble::Outage
        }
        _ => Trouble::Refusal,
    }
}

/// A server's answer may quote the request, credentials and all, so only its code and message are kept.
fn explain(error: &(dyn std::error::Error + 'static), secrets: &[String]) -> String {
    static PATTERNS: LazyLock<[Regex; 4]> = LazyLock::new(|| {
        [
            r"status code: (\d{3}[^:]*)|error response",
            r"<(?:Code|Message)>([^<]*)<",
            r"://[^/@\s]*@",
            r"Error performing (\w+ \S+) in .*? - ",
        ]
        .map(|text| Regex::new(text).expect("a valid pattern"))
    });
    let ([answer, field, password, timing], mut text) = (&*PATTERNS, error.to_string());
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
    secrets
        .iter()
        .fold(password.replace_all(&text, "://").into_owned(), |text, secret| text.replace(secret, "[hidden]"))
}

#[derive(Default)]
struct Health {
    has_answered: bool,
    has_taken_a_write: bool,
    /// When the outage began, and when it was last mentioned.
    outage: Option<(Instant, Instant)>,
    last_failure: Option<Instant>,
}

pub struct Client {
    pub store: Arc<dyn ObjectStore>,
    service: Service,
    secrets: Vec<String>,
    health: Mutex<Health>,
}

impl Client {
    pub fn new(store: Arc<dyn ObjectStore>, service: Service) -> Self {
        Self { store, service, secrets: connect::secrets(), health: Mutex::default() }
    }

    /// One for each bucket. A wrong name or key shows here, where it cannot be taken for an outage or a missing file.
    pub fn of(address: &Address) -> Result<Arc<Self>> {
        static CLIENTS: Mutex<BTreeMap<(Service, String), Arc<Client>>> = Mutex::new(BTreeMap::new());
        let (&Address { service, ref bucket, ref prefix }, place) = (address, address.locate(""));
        let mut clients = CLIENTS.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(client) = clients.get(&(service, bucket.clone())) {
            return Ok(client.clone());
        }
        let store = connect::store(service, bucket).map_err(|error| {
            anyhow!("cannot use {place}: {}. {}", explain(&*error, &connect::secrets()), connect::remedy(service))
        })?;
        let client = Arc::new(Self::new(store, service));
        let probe = prefix.clone().join("train");
        client.request(("use", &place), None, async |store| store.list(Some(&probe)).next().await.transpose())?;
        clients.insert((service, bucket.clone()), client.clone());
        Ok(client)
    }

    /// Whether others may have been unable to write within the last `span`.
    pub fn has_failed_within(&self, span: Duration) -> bool {
        self.health
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .last_failure
            .is_some_and(|time| time.elapsed() < span)
    }

    /// Tries until there is an answer, and for a write asks `permit` before each attempt. `attempt` must bear repeating.
    pub fn request<T>(
        &self,
        (action, place): (&str, &str),
        permit: Option<&dyn Fn() -> Result<()>>,
        attempt: impl AsyncFn(&dyn ObjectStore) -> Result<T, Error>,
    ) -> Result<T> {
        let runtime = RUNTIME.as_ref().map_err(|error| anyhow!("cannot start the threads for {place}: {error}"))?;
        let (mut pause, mut doubted_since) = (FIRST_PAUSE, None);
        loop {
            permit.map_or(Ok(()), |permit| permit())?;
            let outcome = runtime.block_on(attempt(&*self.store));
            let mut health = self.health.lock().unwrap_or_else(PoisonError::into_inner);
            let error = match outcome {
                Ok(value) => {
                    if let Some((since, _)) = health.outage.take() {
                        log::info!("the bucket answers again, after {} s", since.elapsed().as_secs());
                    }
                    health.has_answered = true;
                    health.has_taken_a_write |= permit.is_some();
                    return Ok(value);
                }
                Err(error) => error,
            };
            let cause = explain(&error, &self.secrets);
            if matches!(error, Error::PermissionDenied { .. }) && permit.is_some() && !health.has_taken_a_write {
                bail!(
                    "cannot {action} {place}: {cause}. Use credentials that may write there, or for the evaluator an --output_dir"
                );
            }
            let is_hopeless = match (trouble(&error), health.has_answered) {
                (Trouble::Final, _) | (Trouble::Refusal, false) => true,
                (Trouble::Outage, true) => {
                    doubted_since = None;
                    false
                }
                _ => doubted_since.get_or_insert_with(Instant::now).elapsed() >= SHORT_PATIENCE,
            };
            if is_hopeless {
                bail!("cannot {action} {place}: {cause}. {}", connect::remedy(self.service));
            }
            let now = Instant::now();
            if health.outage.is_none_or(|(_, mentioned)| mentioned.elapsed() >= REMINDER) {
                log::warn!("cannot {action} {place}: {cause}. Trying again; nothing is lost meanwhile");
                health.outage = Some((health.outage.map_or(now, |(since, _)| since), now));
            }
            health.last_failure = Some(now);
            drop(health);
            // At random, so that many clients do not all return at once.
            std::thread::sleep(pause.mul_f64(rand::random_range(0.5..1.0)));
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let of = |code: u16| trouble(&generic(&format!("Server returned non-2xx status code: {code} Words: ")));
        assert!([408, 429, 500, 503].map(of).iter().all(|kind| *kind == Trouble::Outage));
        assert!([400, 403, 404, 501].map(of).iter().all(|kind| *kind == Trouble::Refusal));
        assert_eq!(trouble(&generic("HTTP error: error sending request")), Trouble::Outage);
    }
}
