//! The variables of tensorflow/tpu's ResNet, which are numbered in the order they were made.

use dawnwatch_core::config::{Layout, ModelName, WeightSet};

use super::recognised::{OTHER_NETWORKS, RecognisedNetwork, Shapes, missing, no_such_weights};

const EMA_SUFFIX: &str = "/ExponentialMovingAverage";

pub fn recognise(shapes: &Shapes, wanted: Option<WeightSet>) -> Result<RecognisedNetwork, String> {
    let Some(scope) = shapes.keys().find_map(|name| scope_of(name)) else {
        return Err(format!("it has no conv2d/kernel, so it is not tensorflow/tpu's ResNet. {OTHER_NETWORKS}"));
    };
    let weight_set = wanted.unwrap_or(WeightSet::Raw);
    if weight_set == WeightSet::Ema && !shapes.keys().any(|name| name.ends_with(EMA_SUFFIX)) {
        return Err(no_such_weights(weight_set));
    }
    // Optimisers' slots are one level deeper, and counters one higher.
    let is_of_a_layer = |name: &&String| name.strip_prefix(scope).is_some_and(|rest| rest.matches('/').count() == 1);
    let variables: Vec<&String> = shapes.keys().filter(is_of_a_layer).collect();
    let is_kernel = |name: &str| name[scope.len()..].starts_with("conv2d") && name.ends_with("/kernel");
    let convolutions = variables.iter().filter(|name| is_kernel(name)).count();
    // The nearest depth, so that a missing or extra variable can be named.
    let layouts = ModelName::imagenet_family().map(|name| Layout::tpu(name.depth()));
    let layout =
        layouts.min_by_key(|layout| layout.places().len().abs_diff(convolutions)).ok_or("no depths are known")?;

    let classifier = ["kernel", "bias"].map(|part| format!("{scope}dense/{part}"));
    let [_, bias] = &classifier;
    let classes = *shapes.get(bias).and_then(|shape| shape.first()).ok_or_else(|| missing(bias))?;
    let units = unit_names(&layout, scope);
    let mut network = RecognisedNetwork { layout, classes, weight_set, units, classifier };
    network.check_no_extras(variables.into_iter())?;
    if weight_set == WeightSet::Ema {
        use_averages(&mut network, shapes);
    }
    Ok(network)
}

/// The prefix of the network's variables, if `name` is one of its first two kernels.
fn scope_of(name: &str) -> Option<&str> {
    name.strip_suffix("conv2d/kernel").or(name.strip_suffix("conv2d_1/kernel"))
}

fn numbered(layer: &str, number: usize) -> String {
    if number == 0 { layer.to_owned() } else { format!("{layer}_{number}") }
}

fn unit_names(layout: &Layout, scope: &str) -> Vec<[String; 5]> {
    // A projection sorts before the rest of its block, which is how they are numbered.
    let mut in_creation_order = layout.places();
    in_creation_order.sort_unstable();
    let mut units = Vec::new();
    for place in layout.places() {
        let number = in_creation_order.partition_point(|&other| other < place);
        let conv = numbered("conv2d", number);
        let norm = numbered("batch_normalization", number);
        units.push([
            format!("{scope}{conv}/kernel"),
            format!("{scope}{norm}/gamma"),
            format!("{scope}{norm}/beta"),
            format!("{scope}{norm}/moving_mean"),
            format!("{scope}{norm}/moving_variance"),
        ]);
    }
    units
}

/// Replaces each variable's name by that of its moving average.
fn use_averages(network: &mut RecognisedNetwork, shapes: &Shapes) {
    for name in network.units.iter_mut().flatten().chain(&mut network.classifier) {
        let average = format!("{name}{EMA_SUFFIX}");
        // Batch norm's statistics are averages already, and need not have a second one.
        if !name.contains("/moving_") || shapes.contains_key(&average) {
            *name = average;
        }
    }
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
