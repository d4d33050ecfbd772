//! Seeded sweeps, whose recipes' true means are known.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;

use super::*;

const SWEEPS: usize = 2000;

/// Each recipe's seeds, mean and standard deviation.
type Plan = (usize, f64, f64);

/// The share of sweeps that name a winner whose place in `plans` is `wanted`.
fn share_won(plans: &[Plan], folds: usize, wanted: impl Fn(usize) -> bool) -> f64 {
    let mut random = Pcg64Mcg::seed_from_u64(plans.len() as u64);
    let mut is_won = || {
        let hardness = Vec::from_iter((0..folds).map(|_| 5.0 * random.sample::<f64, _>(StandardNormal)));
        let recipe = |(run, &(count, mean, deviation)): (usize, &Plan)| {
            let seed = |seed: usize| {
                let value = mean + hardness[seed % folds] + deviation * random.sample::<f64, _>(StandardNormal);
                Seed { run, value, images: Some(seed % folds) }
            };
            Recipe { name: String::new(), seeds: (0..count).map(seed).collect() }
        };
        let mut recipes = Vec::from_iter(plans.iter().enumerate().map(recipe));
        recipes.sort_by(|a, b| b.mean().total_cmp(&a.mean()));
        // Most sweeps are settled by the runner-up alone.
        let beats = |rivals: &[Recipe]| over_seeds(&recipes[0], rivals, Metric::TOP1).unwrap().1;
        recipes[0].seeds.len() > 1 && wanted(recipes[0].seeds[0].run) && beats(&recipes[1..2]) && beats(&recipes[1..])
    };
    (0..SWEEPS).filter(|_| is_won()).count() as f64 / SWEEPS as f64
}

#[test]
fn at_most_one_sweep_of_equal_recipes_in_twenty_names_a_winner() {
    let equal = |seeds| (seeds, 80.0, 1.0);
    let mut sweeps = vec![vec![equal(2), equal(12)], vec![equal(6), equal(1), equal(3)]];
    sweeps.push([vec![(6, 80.0, 5.0)], vec![(6, 80.0, 0.2); 9]].concat());
    for recipes in [2, 3, 10, 100] {
        sweeps.extend([2, 3, 6, 12].map(|seeds| vec![equal(seeds); recipes]));
    }
    for plans in sweeps {
        let share = share_won(&plans, 1, |_| true);
        println!("{} recipes of {} seeds: {share}", plans.len(), plans[0].0);
        assert!(share <= 0.05, "{share} of {plans:?}");
    }
    assert!(share_won(&[equal(5); 4], 5, |_| true) <= 0.05);
}

#[test]
fn a_recipe_that_is_three_deviations_better_is_found_with_six_seeds() {
    for (recipes, folds) in [(2, 1), (5, 1), (20, 1), (50, 1), (2, 6)] {
        let plans = [vec![(6, 83.0, 1.0)], vec![(6, 80.0, 1.0); recipes - 1]].concat();
        let share = share_won(&plans, folds, |winner| winner == 0);
        println!("{recipes} recipes, {folds} folds: {share}");
        assert!(share >= 0.8, "{share} of {recipes}");
    }
}
