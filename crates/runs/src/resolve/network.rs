//! Which network a checkpoint is of, and which of its weights are scored.

use anyhow::anyhow;
use dawnwatch_core::config::{Origin, Sourced, WeightSet};
use dawnwatch_models::checkpoint::sidecar::CONFIG;
use dawnwatch_models::checkpoint::{Kind, NetworkRecipe};

use super::inputs::{Inputs, Need, NetworkSource, Unresolved};
use crate::evidence::network::NamedBy;
use crate::flags::Purpose;

pub struct Network {
    pub name: Sourced<String>,
    pub fp32_because: Option<&'static str>,
}

pub fn resolve(inputs: &Inputs) -> Result<Network, Unresolved> {
    let Inputs { flags, records, evidence, .. } = *inputs;
    let Sourced { value: source, origin } = source(inputs)?;
    let facts = evidence.network.as_ref();
    // Our own run may have no checkpoint yet.
    if facts.is_none() && !inputs.is_own_run() {
        return Err(Need::Network(source).into());
    }
    if facts.is_some_and(|facts| facts.has_edited_code) && inputs.stored.own.is_some() {
        inputs
            .warn("the code that --network names has changed. If the network has too, add --rescore to mend its rows");
    }
    let described = facts.and_then(|facts| facts.name.clone()).map(|value| Sourced { value, origin });
    let fp32_because = match source {
        NetworkSource::Graph if records.kind == Kind::Tflite => Some("a TFLite file is computed in its own types"),
        _ if described.is_some() && flags.wants_pytorch => Some("--engine pytorch computes in fp32"),
        _ => None,
    };
    let name = match source {
        NetworkSource::Command => Sourced::recorded("whatever the command runs".to_owned(), "--eval_command"),
        NetworkSource::TrainersLogits => Sourced::recorded("the trainer's own logits".to_owned(), "dawnwatch run"),
        NetworkSource::Graph => Sourced::recorded("a whole graph".to_owned(), "the checkpoint"),
        _ => described
            .or(flags.network.as_ref().filter(|_| !records.is_native()).map(|named| Sourced::flag(named.to_string())))
            .or(records.run.architecture.clone())
            .or(records.sidecar.architecture.clone().map(|name| Sourced::recorded(name, CONFIG)))
            .unwrap_or(Sourced::assumed("a ResNet with torchvision's strides and activations".to_owned())),
    };
    Ok(Network { name, fp32_because })
}

/// The origin is of use only where Python describes the network.
fn source(inputs: &Inputs) -> Result<Sourced<NetworkSource>, Unresolved> {
    let Inputs { flags, records, evidence, .. } = *inputs;
    let without_python =
        || Ok(Sourced::assumed(if records.kind.is_graph() { NetworkSource::Graph } else { NetworkSource::BuiltIn }));
    match flags.purpose {
        Purpose::Command => return Ok(Sourced::flag(NetworkSource::Command)),
        _ if records.is_native() => return without_python(),
        Purpose::Scoring if inputs.takes_trainers_logits() => {
            return Ok(Sourced::assumed(NetworkSource::TrainersLogits));
        }
        Purpose::Export if may_be_any_resnet(inputs) && evidence.fits_resnet.ok_or(Need::FitsResnet)? => {
            return without_python();
        }
        Purpose::Scoring | Purpose::Weights | Purpose::Export => {}
    }
    let is_recorded_whole = inputs.validation_set().is_some();
    if flags.network == Some(NetworkRecipe::PlainResnet) && is_recorded_whole {
        return Err(anyhow!("this run records its network; leave out --network resnet").into());
    }
    if flags.network == Some(NetworkRecipe::PlainResnet) && !records.kind.is_graph() {
        check_plain_resnet(inputs)?;
        return without_python();
    }
    let is_flag = flags.network.is_some();
    if !matches!(records.kind, Kind::Tensors | Kind::Keras) {
        if is_flag || flags.wants_pytorch {
            return Err(
                anyhow!("{} is not PyTorch's or Keras's; leave out --network and --engine", records.path).into()
            );
        }
        return without_python();
    }
    if let Some(name) = records.run.pickled_model.clone().filter(|_| !is_flag) {
        return Ok(name.map(NetworkSource::Pickled));
    }
    let by_sidecar = records.sidecar.recipe.clone().map(|recipe| Sourced::recorded(recipe, CONFIG));
    let recorded = records.run.recipe.clone().or(by_sidecar);
    let named_by_run = recorded.as_ref().map(|recipe| recipe.value.to_string());
    // The user's own word for the network holds until `--rescore`, but their code runs only while they name it.
    let stored = evidence.stored_network.as_ref().filter(|stored| match stored.named_by {
        _ if is_flag => false,
        NamedBy::Flag => stored.overrides == named_by_run && !(flags.rescore && recorded.is_some()),
        NamedBy::Python => records.run.is_described,
        NamedBy::Run => false,
    });
    if let Some(stored) = stored {
        return Ok(Sourced::recorded(NetworkSource::Stored, &stored.folder));
    }
    let Some(Sourced { value: recipe, origin }) = flags.network.clone().map(Sourced::flag).or(recorded) else {
        let needs_python = flags.wants_pytorch || records.kind == Kind::Keras || records.run.is_described;
        return if needs_python { Ok(Sourced::assumed(NetworkSource::Unnamed)) } else { without_python() };
    };
    let may_be_resnet = recipe.may_be_plain_resnet() && records.sidecar.unsupported_feature.is_none();
    if may_be_resnet && !flags.wants_pytorch && !is_recorded_whole && evidence.fits_resnet.ok_or(Need::FitsResnet)? {
        return without_python();
    }
    let named_by = if origin == Origin::Flag { NamedBy::Flag } else { NamedBy::Run };
    Ok(Sourced {
        value: NetworkSource::Recipe { recipe, named_by, overrides: named_by_run.filter(|_| is_flag) },
        origin,
    })
}

/// `dawnwatch.Run` describes every network, but only as a ResNet of ours can one go to timm's format and TFLite.
fn may_be_any_resnet(&Inputs { flags, records, .. }: &Inputs) -> bool {
    records.run.is_described && records.kind == Kind::Tensors && flags.network.is_none() && !flags.wants_pytorch
}

fn check_plain_resnet(inputs: &Inputs) -> Result<(), Unresolved> {
    const OTHER_FORMS: &str = "give --network timm:NAME, torchvision:NAME or FILE.py:FUNCTION";
    let Inputs { flags, records, evidence, .. } = *inputs;
    if flags.wants_pytorch {
        return Err(anyhow!("PyTorch cannot build --network resnet; leave out --engine, or {OTHER_FORMS}").into());
    }
    if !evidence.fits_resnet.ok_or(Need::FitsResnet)? {
        let path = &records.path;
        return Err(anyhow!("{path} is not a plain ResNet, as --network resnet says it is; {OTHER_FORMS}").into());
    }
    Ok(())
}

/// `None` unless a flag or the trainer chooses between several sets.
pub fn weights(inputs: &Inputs) -> Option<Sourced<WeightSet>> {
    let place = format!("what {} validates", inputs.records.trainer.name());
    let by_trainer = inputs.validated_weights().map(|set| Sourced::recorded(set, &place));
    let is_open = inputs.records.run.may_validate_other_weights && !inputs.flags.has_command();
    inputs.flags.weight_set.map(Sourced::flag).or(by_trainer).or(is_open.then(|| Sourced::assumed(WeightSet::Raw)))
}
