//! Listening for a command's Python processes, on the loopback interface, and each one's conversation.

use std::io::{BufReader, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use dawnwatch_storage::locked;
use serde_json::json;

use crate::intake::{Intake, add_pickle};
use crate::joining::Received;
use crate::messages::{Hello, Message, Progress, Verdict, answer, outcome, receive};
use crate::session::{Member, Session};

const MAX_HELLO_BYTES: u64 = 4096;
const PATIENCE_FOR_HELLO: Duration = Duration::from_secs(60);
/// With `--stop_at_target`, how long a step waits for the last pass's row, and then for the other ranks.
const PATIENCE_FOR_VERDICT: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(5);

/// Only a process that knows the token is heard.
pub fn listen(session: Arc<Mutex<Session>>, token: String) -> Result<SocketAddr> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on the loopback interface")?;
    let address = listener.local_addr()?;
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (session, token) = (session.clone(), token.clone());
            std::thread::spawn(move || serve(&stream, &session, &token));
        }
    });
    Ok(address)
}

fn serve(stream: &TcpStream, session: &Mutex<Session>, token: &str) {
    let mut input = BufReader::new(stream);
    let _only_options = (stream.set_nodelay(true), stream.set_read_timeout(Some(PATIENCE_FOR_HELLO)));
    let mut line = Vec::new();
    let _shows_as_no_hello = std::io::BufRead::read_until(&mut (&mut input).take(MAX_HELLO_BYTES), b'\n', &mut line);
    let hello = serde_json::from_slice::<Hello>(&line).ok();
    let Some(hello) = hello.filter(|hello| hello.token == token && hello.rank < hello.world) else { return };
    let _only_an_option = stream.set_read_timeout(None);

    let member = locked(session).admit(&hello);
    if let Err(error) = converse(&mut input, stream, session, member) {
        log::warn!("process {} is no longer watched: {error:#}", hello.pid);
    }
    locked(session).dismiss(member);
}

fn converse(
    input: &mut BufReader<&TcpStream>,
    mut output: &TcpStream,
    session: &Mutex<Session>,
    member: Member,
) -> Result<()> {
    let mut intake = Intake::default();
    while let Some((message, payload)) = receive(input)? {
        match message {
            Message::Pixels { pass, shape, model_bytes } => intake.add_pixels(pass, shape, model_bytes, &payload),
            Message::Forget { pass } => drop(intake.take(pass)),
            Message::Pickle { python } => answer(&mut output, &outcome("id", add_pickle(&payload, &python))),
            Message::Snapshot { .. } => anyhow::bail!("it has sent a message that is only for `dawnwatch.Run`"),
            Message::Place { model_bytes } => {
                answer(&mut output, &outcome("path", locked(session).place_for_weights(member, model_bytes)));
            }
            Message::Validated(share) => {
                let pixels = share.pixels.map(|pass| intake.take(pass));
                let logits = bytemuck::pod_collect_to_vec(&payload);
                drop(payload);
                locked(session).add_share(member, Received { share: *share, logits, pixels });
                answer(&mut output, &json!({}));
            }
            Message::Unpaired { cause, is_broken_off } => locked(session).note_unpaired(cause, is_broken_off),
            Message::Note { text } => locked(session).notices.warn_once(text),
            Message::Training(progress) => answer(&mut output, &json!(verdict(session, member, progress))),
            Message::Saving(mark) => {
                locked(session).add_mark(member, &mark);
                answer(&mut output, &json!({}));
            }
            Message::Trackers { runs, python } => locked(session).note_trackers(member, runs, python),
            Message::OwnMetricsTable {} => locked(session).leave_metrics_table(member),
            Message::TrainingData { record } => locked(session).add_training_data(member, record),
        }
    }
    Ok(())
}

/// Returns whether the condition came to hold.
fn wait_for(session: &Mutex<Session>, condition: impl Fn(&mut Session) -> bool) -> bool {
    let began = Instant::now();
    while !condition(&mut locked(session)) {
        if began.elapsed() > PATIENCE_FOR_VERDICT {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

fn verdict(session: &Mutex<Session>, member: Member, progress: Progress) -> Verdict {
    let clock = progress.clock;
    let resumes = locked(session).add_progress(member, progress);
    let mut flag = None;
    if locked(session).may_stop() {
        wait_for(session, |session| session.has_scored_up_to(member, clock));
        flag = locked(session).stopping_flag(member);
    }
    if let Some(flag) = flag {
        // A rank that went on alone would hang in its next collective.
        let are_together = wait_for(session, |session| session.are_all_at(member, clock));
        locked(session).note_stop(flag, are_together);
    }
    Verdict { stops: flag.is_some(), resumes }
}
