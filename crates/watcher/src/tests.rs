use dawnwatch_core::units::{Step, WallTime};
use proptest::prelude::*;

use crate::evaluations::{self, Evaluation, Placement};
use crate::joining::{Pass, Rank, Received, join, next_pass};
use crate::marks::position_of;
use crate::messages::{Loader, Mark, Model, Position, Role, Shape, Share};

/// Image N has the label N % 2, and the logits N and 0.
fn received(indices: &[u64], is_sharded: bool) -> Received {
    let share = Share {
        pixels: None,
        no_snapshot_because: None,
        clock: 1,
        mark: Mark { position: Position { step: Step(1), ..Position::default() }, weights: Vec::new() },
        saved_at: WallTime::now(),
        shape: Shape(3, 8, 8),
        labels: indices.iter().map(|index| dawnwatch_metrics::Label::One((index % 2) as usize)).collect(),
        threshold: None,
        indices: Some(indices.to_vec()),
        fingerprints: indices.to_vec(),
        names: None,
        classes: None,
        model: Model { is_trained: true, views: 1, ..Model::default() },
        loader: Loader { is_sharded, living: vec![0, 1], ..Loader::default() },
    };
    Received { share, logits: indices.iter().flat_map(|&index| [index as f32, 0.0]).collect(), pixels: None }
}

proptest! {
    #![proptest_config(dawnwatch_testing::seeded(64))]

    #[test]
    fn padded_shares_in_any_order_give_the_pass_of_one_process(
        order in (1..40u64).prop_flat_map(|count| Just(Vec::from_iter(0..count)).prop_shuffle()),
        world in 2..9usize,
        is_sharded: bool,
    ) {
        // A sampler that we do not know may not repeat an image within a rank.
        prop_assume!(is_sharded || order.len() >= world);
        let padded = order.iter().copied().cycle().take(order.len().next_multiple_of(world));
        let of_rank = |rank| received(&Vec::from_iter(padded.clone().skip(rank).step_by(world)), is_sharded);
        let joined = join((0..world).map(of_rank).collect()).unwrap();
        let alone = join(vec![received(&Vec::from_iter(0..order.len() as u64), false)]).unwrap();
        prop_assert_eq!((joined.logits, joined.set, joined.inputs), (alone.logits, alone.set, alone.inputs));
    }
}

#[test]
fn a_pass_waits_for_each_rank_and_a_missing_share_gives_no_row() {
    for (is_sharded, other, has_row) in [(true, Some(2), false), (false, Some(2), true), (false, None, false)] {
        let mut ranks = [Some(1), other].map(|pid| Rank { pid, ..Rank::default() });
        ranks[0].shares.push_back(received(&[0, 1], is_sharded));
        if other.is_some() {
            assert!(next_pass(&mut ranks).is_none());
            ranks[1].trained_at = Some(1);
        }
        assert_eq!(next_pass(&mut ranks).unwrap().is_ok(), has_row);
    }
}

#[test]
fn a_pass_goes_to_its_evaluation_or_gets_a_name() {
    type Change = fn(&mut Pass);
    let later: Change = |pass| pass.first.mark.position.step = Step(2);
    let other_loader: Change = |pass| (pass.first.loader.serial, pass.inputs) = (1, 7);
    let cases: [(&[Change], &str); 10] = [
        (&[], "repeat"),
        (&[later], "main"),
        (&[|pass| pass.first.model.sample = vec![(1, vec![1.0])]], "extra"),
        (&[later, |pass| (pass.first.loader.serial, pass.first.model.serial) = (1, 1)], "main"),
        (&[later, other_loader], "second"),
        (&[later, other_loader, |pass| pass.first.loader.living = vec![1]], "main"),
        (&[later, other_loader, |pass| pass.first.shape = Shape(3, 16, 16)], "main"),
        (&[other_loader, |pass| pass.first.loader.role = Role::Test], "test"),
        (&[later, |pass| pass.first.model.views = 2], "views"),
        (
            &[later, |pass| {
                pass.first.model = Model { serial: 1, views: 1, hint: Some("ema".into()), ..Model::default() }
            }],
            "ema",
        ),
    ];
    for (changes, expected) in cases {
        let mut pass = join(vec![received(&[0, 1], false)]).unwrap();
        let mut known = [Evaluation::new(String::new(), &pass)];
        known[0].add(&pass);
        changes.iter().for_each(|change| change(&mut pass));
        let found = match evaluations::place(&known, &pass) {
            Placement::Repeat => "repeat".to_owned(),
            Placement::In(_) => "main".to_owned(),
            Placement::New => evaluations::name(&known, &pass),
        };
        assert_eq!(found, expected);
    }
}

#[test]
fn only_weights_that_training_gave_resume_a_run() {
    let mark = |step, value: f32| Mark {
        position: Position { step: Step(step), ..Position::default() },
        weights: vec![(4, vec![value, 1.0])],
    };
    let marks = [mark(0, 1.0), mark(10, 2.0), mark(20, 3.0), mark(30, 3.001)];
    let step = |weights: &[_]| position_of(&marks, weights).map(|position| position.step.0);
    assert_eq!(
        [1.0, 2.0, 2.5, 3.0, 3.002].map(|value| step(&mark(0, value).weights)),
        [None, Some(10), None, Some(20), Some(30)]
    );
    assert_eq!(step(&[(4, vec![2.0, 1.0]), (9, vec![5.0, 5.0])]), Some(10));
    assert_eq!(step(&[(5, vec![2.0, 1.0])]), None);
    assert_eq!(step(&[]), None);
}
