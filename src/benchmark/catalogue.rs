//! Named benchmarks, from TOML: the built-in file, and the user's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use toml::Table;

const BUILT_IN: &str = include_str!("catalogue.toml");
const FORMAT_VERSION: u32 = 1;
/// How many sections a chain of `like` may lead through.
const MAX_ANCESTORS: usize = 16;
const MAX_ENTRIES: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format_version: Option<u32>,
    #[serde(default)]
    variant: BTreeMap<String, Table>,
    #[serde(default)]
    benchmark: BTreeMap<String, Section>,
}

#[derive(Clone, Deserialize)]
struct Section {
    like: Option<String>,
    variants: Option<Vec<String>>,
    data_folders: Option<Vec<String>>,
    batch_per_device: Option<usize>,
    #[serde(flatten)]
    flags: Table,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub name: String,
    /// What its data may be called in `--root_data_dir`.
    pub data_folders: Vec<String>,
    pub batch_per_device: Option<usize>,
    /// Tables of flags; a later one overrides an earlier.
    pub layers: Vec<Table>,
}

#[derive(Default)]
pub struct Catalogue {
    variants: BTreeMap<String, Table>,
    sections: BTreeMap<String, Section>,
    pub entries: BTreeMap<String, Entry>,
}

pub fn check_name(name: &str) -> Result<String, String> {
    let is_plain = name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) && (1..=100).contains(&name.len());
    if is_plain { Ok(name.to_owned()) } else { Err("a name has up to 100 letters, digits, `_`, `-` and `.`".into()) }
}

impl Catalogue {
    pub fn built_in() -> Self {
        let mut catalogue = Self::default();
        catalogue.add(BUILT_IN.parse().expect("valid TOML")).expect("a valid catalogue");
        catalogue
    }

    /// Returns the new entries, which replace older ones of the same names.
    pub fn add(&mut self, table: Table) -> Result<Vec<Entry>> {
        let file: File = table.try_into().context("write each benchmark's flags below a line [benchmark.NAME]")?;
        if let Some(version) = file.format_version.filter(|&version| version > FORMAT_VERSION) {
            bail!("it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade dawnwatch");
        }
        self.variants.extend(file.variant);
        self.sections.extend(file.benchmark.clone());
        let mut added = Vec::new();
        for name in file.benchmark.keys() {
            added.extend(self.expand(name).with_context(|| format!("[benchmark.{name}]"))?);
            ensure!(added.len() <= MAX_ENTRIES, "it has more than the limit of {MAX_ENTRIES} benchmarks");
        }
        self.entries.extend(added.iter().map(|entry| (entry.name.clone(), entry.clone())));
        Ok(added)
    }

    /// A section's entries: one for each of its variants, or one if it has none.
    fn expand(&self, name: &str) -> Result<Vec<Entry>> {
        let chain = self.with_ancestors(name)?;
        let base = Entry {
            name: name.to_owned(),
            data_folders: chain.iter().find_map(|section| section.data_folders.clone()).unwrap_or_default(),
            batch_per_device: chain.iter().find_map(|section| section.batch_per_device),
            layers: chain.iter().rev().map(|section| section.flags.clone()).collect(),
        };
        let variants = chain.iter().find_map(|section| section.variants.as_deref()).unwrap_or_default();
        let mut entries = Vec::new();
        // One over the limit is enough for `add` to refuse the file.
        for variant in variants.iter().take(MAX_ENTRIES + 1) {
            entries.push(self.with_variant(&base, variant)?);
        }
        if entries.is_empty() {
            entries.push(base);
        }
        for entry in &entries {
            check_name(&entry.name).map_err(anyhow::Error::msg)?;
        }
        Ok(entries)
    }

    /// A section, then the one that it is `like`, and so on.
    fn with_ancestors(&self, name: &str) -> Result<Vec<&Section>> {
        let mut section = &self.sections[name];
        let mut chain = vec![section];
        while let Some(parent) = &section.like {
            ensure!(
                chain.len() <= MAX_ANCESTORS,
                "`like` leads in a circle, or through more than {MAX_ANCESTORS} others"
            );
            section =
                self.sections.get(parent).with_context(|| format!("it is like `{parent}`, which is no section"))?;
            chain.push(section);
        }
        Ok(chain)
    }

    fn with_variant(&self, base: &Entry, variant: &str) -> Result<Entry> {
        let Some(flags) = self.variants.get(variant) else {
            let known = Vec::from_iter(self.variants.keys().cloned()).join(", ");
            bail!("the variant `{variant}` is not one of {known}");
        };
        let mut entry = base.clone();
        entry.name = format!("{}_{variant}", base.name);
        entry.layers.push(flags.clone());
        Ok(entry)
    }

    /// In the order asked for, each once. A request is names with commas between, or `filter:REGEX`.
    pub fn select(&self, requests: &[String]) -> Result<Vec<&Entry>> {
        let mut chosen = Vec::new();
        let mut seen = BTreeSet::new();
        for request in requests {
            let entries = match request.trim().strip_prefix("filter:") {
                Some(pattern) => self.matching(pattern)?,
                None => request.split(',').map(|name| self.named(name.trim())).collect::<Result<_>>()?,
            };
            chosen.extend(entries.into_iter().filter(|&entry| seen.insert(&entry.name)));
        }
        Ok(chosen)
    }

    fn matching(&self, pattern: &str) -> Result<Vec<&Entry>> {
        let regex = regex::Regex::new(pattern).with_context(|| format!("`{pattern}` is not a regular expression"))?;
        let found: Vec<_> = self.entries.values().filter(|entry| regex.is_match(&entry.name)).collect();
        ensure!(!found.is_empty(), "no benchmark matches `{pattern}`; --list shows them");
        Ok(found)
    }

    fn named(&self, name: &str) -> Result<&Entry> {
        if let Some(entry) = self.entries.get(name) {
            return Ok(entry);
        }
        let nearest = self.entries.keys().max_by(|a, b| strsim::jaro(name, a).total_cmp(&strsim::jaro(name, b)));
        let nearest = nearest.map_or("", String::as_str);
        bail!("there is no benchmark `{name}`; did you mean `{nearest}`? --list shows them")
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    const MINE: &str = "[variant.slow]\nthreads = 1\n[benchmark.mine]\nlike = 'fashion_mnist_tflite'\nvariants = ['slow', 'cpu']\nseed = 4\n";

    #[test]
    fn a_section_inherits_and_gives_an_entry_for_each_variant() {
        let added = Catalogue::built_in().add(MINE.parse().unwrap()).unwrap();
        assert_eq!(Vec::from_iter(added.iter().map(|entry| &*entry.name)), ["mine_slow", "mine_cpu"]);
        assert_eq!(added[0].data_folders[0], "fashion-mnist");
        assert_eq!(added[0].layers[2..], ["seed = 4".parse::<Table>().unwrap(), "threads = 1".parse().unwrap()]);
    }

    #[test]
    fn faults_are_named() {
        for (text, cause) in [
            ("[benchmark.a]\nlike = 'a'", "circle"),
            ("[benchmark.a]\nvariants = ['3_gpu']", "not one of 1_gpu"),
            ("[benchmark.'../a']", "letters, digits"),
            ("seed = 1", "[benchmark.NAME]"),
            ("format_version = 2", "upgrade"),
        ] {
            let message = format!("{:#}", Catalogue::built_in().add(text.parse().unwrap()).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn a_damaged_file_is_refused_or_gives_plain_names(bytes in damaged(MINE.into())) {
            let table = String::from_utf8_lossy(&bytes).parse().unwrap_or_default();
            prop_assert!(Catalogue::built_in().add(table).unwrap_or_default().iter().all(|entry| !entry.name.contains('/')));
        }
    }
}
