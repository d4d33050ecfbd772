//! The variables of tensorflow/tpu's ResNet, which are numbered in the order they were made.

use super::{OTHER_NETWORKS, Recognised, Shapes, WeightSet, missing, no_such_weights};
use crate::config::{Layout, ModelName, Place};

const EMA: &str = "/ExponentialMovingAverage";
const LAYERS: [&str; 2] = ["conv2d", "batch_normalization"];

fn numbered(layer: &str, number: usize) -> String {
    if number == 0 { layer.to_owned() } else { format!("{layer}_{number}") }
}

pub fn recognise(shapes: &Shapes, wanted: Option<WeightSet>) -> Result<Recognised, String> {
    let scope =
        shapes.keys().find_map(|name| name.strip_suffix("conv2d/kernel").or(name.strip_suffix("conv2d_1/kernel")));
    let scope = scope
        .ok_or_else(|| format!("it has no conv2d/kernel, so it is not tensorflow/tpu's ResNet. {OTHER_NETWORKS}"))?;
    let weight_set = wanted.unwrap_or(WeightSet::Raw);
    if weight_set == WeightSet::Ema && !shapes.keys().any(|name| name.ends_with(EMA)) {
        return Err(no_such_weights(weight_set));
    }
    // Optimisers' slots lie one level deeper, and counters one higher.
    let variables =
        || shapes.keys().filter(|name| name.strip_prefix(scope).is_some_and(|rest| rest.matches('/').count() == 1));
    let count =
        variables().filter(|name| name[scope.len()..].starts_with(LAYERS[0]) && name.ends_with("/kernel")).count();
    // The nearest depth, so that a variable too few or too many is named below.
    let layouts = ModelName::imagenet_family().map(|name| Layout::tpu(name.depth()));
    let layout = layouts.min_by_key(|layout| layout.places().len().abs_diff(count)).ok_or("no depths are known")?;

    let (places, mut in_their_order) = (layout.places(), layout.places());
    // A projection sorts before the rest of its block, which is how they are numbered.
    in_their_order.sort_unstable();
    let names_of = |place: &Place| {
        let [conv, norm] = LAYERS.map(|layer| numbered(layer, in_their_order.partition_point(|other| other < place)));
        [(&conv, "kernel"), (&norm, "gamma"), (&norm, "beta"), (&norm, "moving_mean"), (&norm, "moving_variance")]
            .map(|(layer, part)| format!("{scope}{layer}/{part}"))
    };
    let classifier = ["kernel", "bias"].map(|part| format!("{scope}dense/{part}"));
    let classes = *shapes.get(&classifier[1]).and_then(|shape| shape.first()).ok_or_else(|| missing(&classifier[1]))?;
    let units = places.iter().map(names_of).collect();
    let mut network = Recognised { layout, classes, weight_set, units, classifier }.covering(variables())?;
    if weight_set == WeightSet::Ema {
        let names = network.units.iter_mut().flatten().chain(&mut network.classifier);
        // Batch norm's statistics are averages already, and need not have a second one.
        names
            .filter(|name| !name.contains("/moving_") || shapes.contains_key(&format!("{name}{EMA}")))
            .for_each(|name| *name += EMA);
    }
    Ok(network)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_depth_follows_from_the_count_and_projections_come_first() {
        for (depth, convolutions) in [(18, 21), (34, 37), (50, 53), (101, 104), (152, 155), (200, 203)] {
            let names = (0..convolutions).map(|number| format!("{}/kernel", numbered("conv2d", number)));
            let others = ["dense/bias", "dense/bias/Momentum", "global_step"].map(String::from);
            let network = recognise(&names.chain(others).map(|name| (name, vec![10])).collect(), None).unwrap();
            assert_eq!((&network.layout, network.classes), (&Layout::tpu(depth), 10));
            let projection = if depth < 50 { 3 } else { 4 };
            assert_eq!(
                [&network.units[1][0], &network.units[projection][1]],
                ["conv2d_2/kernel", "batch_normalization_1/gamma"]
            );
        }
    }
}
