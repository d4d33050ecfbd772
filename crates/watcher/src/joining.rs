//! The ranks' shares of a validation pass, as the pass that one process would have made.

use std::collections::{HashMap, VecDeque};

use anyhow::{Result, anyhow};
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_data::snapshot::{Member, Part, without_common_folder};
use dawnwatch_metrics::{Label, Problem};
use dawnwatch_models::checkpoint::logits::TrainerLogits;
use xxhash_rust::xxh3::xxh3_64;

use crate::messages::Share;

pub struct Received {
    pub share: Share,
    pub logits: Vec<f32>,
    /// `None` if they were not sent.
    pub pixels: Option<Result<Part>>,
}

/// A whole validation pass. Its images are in the data set's order.
pub struct Pass {
    /// The first rank's, for all that is not about single images.
    pub first: Share,
    pub logits: TrainerLogits,
    /// As [`ValidationSet::id`].
    pub set: String,
    /// Equal for two passes whose inputs are.
    pub inputs: u64,
    /// The id of the one that has its pixels, or why that could not be made.
    pub snapshot: Option<Result<String, String>>,
}

#[derive(Default)]
pub struct Rank {
    /// If it has ever connected.
    pub pid: Option<u32>,
    pub has_gone: bool,
    /// The clock when it last went on training. No share from up to then is still to come.
    pub trained_at: Option<u64>,
    pub shares: VecDeque<Received>,
}

impl Rank {
    pub fn is_past(&self, clock: u64) -> bool {
        self.has_gone || self.trained_at >= Some(clock)
    }

    fn counterpart(&self, of: &Share) -> Option<usize> {
        let kind = |it: &Share| (it.clock, it.model.is_trained, it.model.views, it.loader.is_sharded, it.loader.role);
        self.shares
            .iter()
            .position(|other| kind(&other.share) == kind(of) && other.share.model.signature == of.model.signature)
    }
}

/// The first rank's next pass, once every other rank has given its share or gone on. An error says why it gets no row.
pub fn next_pass(ranks: &mut [Rank]) -> Option<Result<Pass>> {
    let (first, others) = ranks.split_first_mut()?;
    let Some(Received { share, .. }) = first.shares.front() else {
        // What the first rank has no part in has no weights.
        others.iter_mut().for_each(|rank| rank.shares.retain(|it| !first.is_past(it.share.clock)));
        return None;
    };
    // Each process connects at its first step.
    let should_have_connected = share.clock > 0 || first.is_past(1);
    let is_elsewhere = |rank: &Rank| rank.pid.is_none() && should_have_connected;
    if !others.iter().all(|rank| rank.counterpart(share).is_some() || rank.is_past(share.clock) || is_elsewhere(rank)) {
        return None;
    }
    let has_absent_rank = others.iter().any(is_elsewhere);
    let found: Vec<_> = others.iter_mut().filter_map(|rank| rank.shares.remove(rank.counterpart(share)?)).collect();
    let lacks_a_share = share.loader.is_sharded && found.len() < others.len();
    let shares = first.shares.pop_front().into_iter().chain(found).collect();
    Some(match () {
        () if has_absent_rank => Err(anyhow!("some of its ranks are on other hosts")),
        () if lacks_a_share => Err(anyhow!("its sampler divides the images, and not every rank validated its part")),
        () => join(shares),
    })
}

/// What makes two images the same one.
#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Index(u64),
    Name(&'a str),
    Content(&'a [usize], u64),
}

/// Each image once, however the ranks divided, padded or repeated them.
fn members(shares: &[&Share]) -> Vec<Member> {
    let has_indices = shares.iter().all(|share| share.indices.is_some());
    let is_divided_by_index = shares.len() > 1 && has_indices && shares[0].loader.is_sharded;
    let index = |&(rank, row): &Member| shares[rank].indices.as_ref().map(|indices| indices[row]);
    let name = |&(rank, row): &Member| shares[rank].names.as_ref().map(|names| names[row].as_str());
    let content = |&(rank, row): &Member| (shares[rank].labels[row].classes(), shares[rank].fingerprints[row]);
    let identity = |member: &Member| match (index(member).filter(|_| is_divided_by_index), name(member)) {
        (Some(index), _) => Identity::Index(index),
        (None, Some(name)) => Identity::Name(name),
        (None, None) => Identity::Content(content(member).0, content(member).1),
    };

    let mut members = Vec::new();
    let mut first_ranks = HashMap::new();
    for (rank, share) in shares.iter().enumerate() {
        for member in (0..share.labels.len()).map(|row| (rank, row)) {
            let earlier = first_ranks.get(&identity(&member)).copied();
            // Within one rank, only a sampler's padding repeats an image that the data set has once.
            if earlier.is_none() || (earlier == Some(rank) && !is_divided_by_index) {
                first_ranks.insert(identity(&member), rank);
                members.push(member);
            }
        }
    }
    if has_indices {
        members.sort_by_key(|member| (index(member), member.0));
    } else {
        members.sort_by_key(|member| (name(member), content(member)));
    }
    members
}

pub fn join(received: Vec<Received>) -> Result<Pass> {
    let shares: Vec<&Share> = received.iter().map(|it| &it.share).collect();
    let classes = received[0].logits.len() / shares[0].labels.len().max(1);
    let fits = |Received { share, logits, .. }: &Received| {
        let lengths =
            [share.indices.as_ref().map(Vec::len), share.names.as_ref().map(Vec::len), Some(share.fingerprints.len())];
        lengths.into_iter().flatten().all(|len| len == share.labels.len())
            && share.labels.iter().flat_map(Label::classes).all(|&class| class < classes)
            && logits.len() == classes * share.labels.len()
    };
    anyhow::ensure!(classes > 0 && received.iter().all(fits), "its ranks have different numbers of classes");

    let members = members(&shares);
    let mut labels: Vec<_> = members.iter().map(|&(rank, row)| shares[rank].labels[row].clone()).collect();
    // One rank's images may happen to have one class each.
    if !Problem::of(&labels).is_single_label() {
        labels = labels.into_iter().map(Label::into_set).collect();
    }
    let names = members.iter().map(|&(rank, row)| Some(shares[rank].names.as_ref()?[row].clone()));
    let names = names.collect::<Option<Vec<_>>>().map(without_common_folder);
    let set = ValidationSet::id_of(&labels, names.as_deref());
    let mut inputs: Vec<_> = members.iter().map(|&(rank, row)| shares[rank].fingerprints[row]).collect();
    inputs.push(xxh3_64(format!("{set} {:?}", shares[0].shape).as_bytes()));
    let mut logits = Vec::with_capacity(members.len() * classes);
    for &(rank, row) in &members {
        logits.extend_from_slice(&received[rank].logits[row * classes..][..classes]);
    }

    let (shares, parts): (Vec<_>, Vec<_>) = received.into_iter().map(|it| (it.share, it.pixels)).unzip();
    let parts = parts.into_iter().collect::<Option<Result<Vec<_>>>>();
    let snapshot = parts.map(|parts| Part::join(parts?, &members, &labels, names.as_deref()));
    Ok(Pass {
        snapshot: snapshot.map(|made| made.map_err(|error| format!("{error:#}"))),
        first: shares.into_iter().next().expect("the first rank's share"),
        logits: TrainerLogits { labels, classes, logits },
        set,
        inputs: xxh3_64(bytemuck::cast_slice(&inputs)),
    })
}
