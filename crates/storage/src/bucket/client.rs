//! Requests that are repeated through an outage, with errors that show no credentials.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use futures_util::StreamExt;
use futures_util::future::{Either, select};
use object_store::path::Path as Key;
use object_store::{Error, ObjectStore};
use tokio::runtime::Runtime;

use super::address::{Address, Service};
use super::connect::{self, Stores};
use super::errors::{ErrorKind, error_kind, explain};
use super::patience::{self, Deadline, Refused};
use crate::interface::Inaccessible;
use crate::mutex::locked;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How long to try a store that has never answered, or that refuses what it used to allow, as one may while it starts.
const SHORT_PATIENCE: Duration = Duration::from_secs(60);
const DEADLINE_POLL: Duration = Duration::from_millis(200);
const REMINDER: Duration = Duration::from_secs(300);

static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build());

struct Outage {
    began: Instant,
    last_logged: Instant,
}

#[derive(Default)]
struct Health {
    has_answered: bool,
    has_taken_a_write: bool,
    /// Whether a request has been refused for all of its patience since the last success. The next need not wait again.
    has_kept_refusing: bool,
    outage: Option<Outage>,
    last_failure: Option<Instant>,
}

impl Health {
    fn note_success(&mut self, is_write: bool) {
        if let Some(outage) = self.outage.take() {
            log::info!("the bucket answers again, after {} s", outage.began.elapsed().as_secs());
        }
        self.has_answered = true;
        self.has_kept_refusing = false;
        self.has_taken_a_write |= is_write;
    }

    /// Logs the message when an outage begins, and now and then while it lasts.
    fn note_failure(&mut self, message: &str) {
        let now = Instant::now();
        self.last_failure = Some(now);
        match &mut self.outage {
            Some(outage) if outage.last_logged.elapsed() < REMINDER => return,
            Some(outage) => outage.last_logged = now,
            None => self.outage = Some(Outage { began: now, last_logged: now }),
        }
        log::warn!("{message}. Trying again; nothing is lost meanwhile");
    }
}

pub struct Client {
    stores: Stores,
    service: Service,
    secrets: Vec<String>,
    /// A prefix that may be listed, for as long as the bucket takes the credentials.
    probe: Key,
    health: Mutex<Health>,
}

impl Client {
    pub fn new(stores: Stores, address: &Address) -> Self {
        let probe = address.prefix.clone().join("train");
        Self { stores, service: address.service, secrets: connect::secrets(), probe, health: Mutex::default() }
    }

    /// One for each bucket. A wrong name or key shows here, where it cannot be taken for an outage or a missing file.
    pub fn of(address: &Address) -> Result<Arc<Self>> {
        static CLIENTS: Mutex<BTreeMap<(Service, String), Arc<Client>>> = Mutex::new(BTreeMap::new());
        let &Address { service, ref bucket, .. } = address;
        let place = address.locate("");
        let mut clients = locked(&CLIENTS);
        if let Some(client) = clients.get(&(service, bucket.clone())) {
            return Ok(client.clone());
        }
        let stores = connect::stores(service, bucket).map_err(|error| {
            anyhow!("cannot use {place}: {}. {}", explain(&*error, &connect::secrets()), connect::remedy(service))
        })?;
        let client = Arc::new(Self::new(stores, address));
        client.request("use", &place, None, &Deadline::default(), async |store| client.probe(store).await)?;
        clients.insert((service, bucket.clone()), client.clone());
        Ok(client)
    }

    async fn probe(&self, store: &dyn ObjectStore) -> Result<(), Error> {
        store.list(Some(&self.probe)).next().await.transpose().map(drop)
    }

    /// Whether others may have been unable to write within the last `span`.
    pub fn has_failed_within(&self, span: Duration) -> bool {
        locked(&self.health).last_failure.is_some_and(|time| time.elapsed() < span)
    }

    /// Tries until there is an answer, so `attempt` must be safe to repeat. A write has a `permit`, which is asked
    /// before each attempt. `action` and `place` are for messages.
    pub fn request<T>(
        &self,
        action: &str,
        place: &str,
        permit: Option<&dyn Fn() -> Result<()>>,
        deadline: &Deadline,
        attempt: impl AsyncFn(&dyn ObjectStore) -> Result<T, Error>,
    ) -> Result<T> {
        let runtime = RUNTIME.as_ref().map_err(|error| anyhow!("cannot start the threads for {place}: {error}"))?;
        let is_write = permit.is_some();
        let mut pause = FIRST_PAUSE;
        let mut pause_before = Duration::ZERO;
        let mut doubted_since = None;
        let mut was_refused_alone = false;
        loop {
            if let Some(outage) = patience::outage_met() {
                bail!(outage);
            }
            if let Some(permit) = permit {
                permit()?;
            }
            let store = if is_write { &self.stores.for_writing } else { &self.stores.for_reading };
            let Some(outcome) = runtime.block_on(self.unless_past(deadline, pause_before, attempt(&**store))) else {
                bail!("cannot {action} {place}: the bucket does not answer, and the time to wait for it is over");
            };
            let error = match outcome {
                Ok(value) => {
                    locked(&self.health).note_success(is_write);
                    return Ok(value);
                }
                Err(error) => error,
            };
            let message = format!("cannot {action} {place}: {}", explain(&error, &self.secrets));
            // A bucket that is starting, or credentials that have expired, would fail the probe too.
            let may_be_alone =
                !is_write && error_kind(&error) == ErrorKind::Refusal && locked(&self.health).has_answered;
            let is_refused_alone = may_be_alone
                && matches!(
                    runtime.block_on(self.unless_past(deadline, Duration::ZERO, self.probe(&**store))),
                    Some(Ok(()))
                );
            if is_refused_alone && was_refused_alone {
                bail!(Inaccessible(format!(
                    "{message}. The rest of the bucket answers, so check this one's permissions"
                )));
            }
            was_refused_alone = is_refused_alone;
            if is_refused_alone {
                continue;
            }
            let mut health = locked(&self.health);
            if matches!(error, Error::PermissionDenied { .. }) && is_write && !health.has_taken_a_write {
                bail!("{message}. Use credentials that may write there, or for the evaluator an --output_dir");
            }
            let should_give_up = match (error_kind(&error), health.has_answered) {
                (ErrorKind::Final, true) => bail!(Inaccessible(message)),
                (ErrorKind::Final | ErrorKind::Refusal, false) => true,
                (ErrorKind::Outage, true) => {
                    doubted_since = None;
                    patience::note_outage(&message);
                    false
                }
                _ => {
                    health.has_kept_refusing |=
                        doubted_since.get_or_insert_with(Instant::now).elapsed() >= SHORT_PATIENCE;
                    health.has_kept_refusing
                }
            };
            if should_give_up {
                bail!(Refused(format!("{message}. {}", connect::remedy(self.service))));
            }
            health.note_failure(&message);
            // The pause is random, so that many clients do not all return at once.
            pause_before = pause.mul_f64(rand::random_range(0.5..1.0));
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Pauses, and then makes the attempt. `None` if the deadline passes first, while the bucket is failing.
    async fn unless_past<T>(
        &self,
        deadline: &Deadline,
        pause: Duration,
        attempt: impl Future<Output = T>,
    ) -> Option<T> {
        let out_of_time = async {
            while !(deadline.is_past() && self.has_failed_within(SHORT_PATIENCE)) {
                tokio::time::sleep(DEADLINE_POLL).await;
            }
        };
        let after_pause = async {
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            attempt.await
        };
        match select(pin!(out_of_time), pin!(after_pause)).await {
            Either::Left(_) => None,
            Either::Right((outcome, _)) => Some(outcome),
        }
    }
}
