//! The parts of TensorBoard's events that hold scalars, and tell when a step was reached.

use prost::Message;

// The values of `SessionLog.status`.
const STARTED: i32 = 1;
const CHECKPOINT_SAVED: i32 = 3;

#[derive(Message)]
pub struct Event {
    /// Unix seconds.
    #[prost(double, tag = "1")]
    pub wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
    #[prost(message, optional, tag = "7")]
    session_log: Option<SessionLog>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Value>,
}

#[derive(Message)]
struct Value {
    #[prost(bytes, tag = "1")]
    tag: Vec<u8>,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

#[derive(Message)]
struct SessionLog {
    #[prost(int32, tag = "1")]
    status: i32,
}

impl Event {
    /// What a file begins with.
    pub fn header(wall_time: f64) -> Self {
        Self { wall_time, file_version: Some("brain.Event:2".into()), ..Self::default() }
    }

    /// Tells readers to forget what earlier files say of `step` and later.
    pub fn restart(wall_time: f64, step: u64) -> Self {
        Self { wall_time, step: step as i64, session_log: Some(SessionLog { status: STARTED }), ..Self::default() }
    }

    pub fn scalars(wall_time: f64, step: u64, scalars: &[(&str, f64)]) -> Self {
        let values =
            scalars.iter().map(|&(tag, value)| Value { tag: tag.into(), simple_value: Some(value as f32) }).collect();
        Self { wall_time, step: step as i64, summary: Some(Summary { values }), ..Self::default() }
    }

    pub fn to_record(&self) -> Vec<u8> {
        super::record::frame(&self.encode_to_vec())
    }

    /// `None` if the payload is not an event with a plausible time.
    pub fn parse(payload: &[u8]) -> Option<Self> {
        Self::decode(payload).ok().filter(|event| (1.0..1e11).contains(&event.wall_time))
    }

    /// The tag of each value in its summary, and the value if it is a plain scalar.
    pub fn values(&self) -> impl Iterator<Item = (&[u8], Option<f32>)> {
        self.summary.iter().flat_map(|summary| &summary.values).map(|value| (&value.tag[..], value.simple_value))
    }

    /// The step, if the event marks training reaching it, and not a restart from it.
    pub fn step_reached(&self) -> Option<u64> {
        let is_checkpoint = self.session_log.as_ref().is_some_and(|log| log.status == CHECKPOINT_SAVED);
        if self.summary.is_some() || is_checkpoint { u64::try_from(self.step).ok() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const SUMMARY_AT_STEP_300: &[u8] = b"\x09\x00\x00\x00\x00\x65\xcd\xcd\x41\x10\xac\x02\x2a\x02\x0a\x00";

    #[test]
    fn a_summary_marks_its_step_and_a_header_does_not() {
        let event = Event::parse(SUMMARY_AT_STEP_300).unwrap();
        assert_eq!((event.wall_time, event.step_reached()), (1e9, Some(300)));
        assert_eq!(Event::parse(&SUMMARY_AT_STEP_300[..9]).unwrap().step_reached(), None);
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_damaged_event_is_refused_or_has_a_time(payload in damaged(SUMMARY_AT_STEP_300.into())) {
            prop_assert!(Event::parse(&payload).is_none_or(|event| event.wall_time.is_finite()));
        }
    }
}
