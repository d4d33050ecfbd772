//! From the labels that files give to the classes of a network.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, bail};

use super::collection::Collection;
use super::lists::ListSyntax;
use crate::classes::{ClassList, natural_key, number};
use crate::data_set::LabelKind;
use crate::request::{ClassCount, Request, classes_of_numeric_labels};

/// Splits the labels of a data set's parts, if they are lists of classes.
pub fn read_lists(mut parts: Vec<&mut Collection>, request: &Request) -> Result<()> {
    let labels = BTreeSet::from_iter(parts.iter().flat_map(|part| &part.labels).map(String::as_str));
    let classes = request.classes.map(|classes| &classes.names[..]);
    let found = ListSyntax::of(&Vec::from_iter(labels), classes);
    let Some(syntax) = found.filter(|_| request.may_split_labels) else {
        return parts.iter().try_for_each(|part| part.ensure_one_class_each(found));
    };
    if parts.iter_mut().map(|part| part.split_lists(syntax)).filter(|&has_sets| has_sets).count() == 0 {
        parts.into_iter().for_each(Collection::unwrap_sets);
    }
    Ok(())
}

fn numbers(collection: &Collection) -> Option<Vec<usize>> {
    collection.labels.iter().map(|label| number(label)).collect()
}

pub fn kind(collection: &Collection) -> LabelKind {
    match (&collection.declared_names, numbers(collection)) {
        (_, None) => LabelKind::Names,
        (Some(_), Some(_)) => LabelKind::NamedNumbers,
        (None, Some(_)) => LabelKind::Numbers,
    }
}

/// The classes as `request` lists them, or else as the labels of `main` show them. `other` is the second part.
pub fn class_list(main: &Collection, other: Option<&Collection>, request: &Request) -> Result<ClassList> {
    if let Some(given) = request.classes {
        return Ok(given.without_title(main.declared_names.as_ref().unwrap_or(&main.labels)));
    }
    let origin = main.place.display().to_string();
    let Some(mut numbers_seen) = numbers(main) else {
        let mut names = main.labels.clone();
        names.sort_unstable();
        if request.folder_rule.is_timms() {
            names.sort_by_cached_key(|name| natural_key(name));
        }
        warn_of_letter_case(&names, &origin);
        return Ok(ClassList { names, origin });
    };
    if let Some(declared) = &main.declared_names {
        return ClassList::of_names(declared.iter().map(String::as_str), origin);
    }
    numbers_seen.extend(other.and_then(numbers).unwrap_or_default());
    let count = numbers_seen.into_iter().max().map_or(0, |highest| highest + 1);
    Ok(ClassList { names: classes_of_numeric_labels(request, None, ClassCount::AtLeast(count))?, origin })
}

fn warn_of_letter_case(names: &[String], origin: &str) {
    let mut by_lower_name = HashMap::new();
    for name in names {
        if let Some(other) = by_lower_name.insert(name.to_lowercase(), name) {
            log::warn!("{origin} has the labels `{other}` and `{name}`, which count as two classes");
            return;
        }
    }
}

/// The class of each of a collection's labels: by its name, or else by its number.
pub fn classes_of(collection: &Collection, list: &ClassList) -> Result<Vec<usize>> {
    let place = collection.place.display();
    let numbers = numbers(collection);
    let mut names = collection.labels.clone();
    if let (Some(declared), Some(numbers)) = (&collection.declared_names, &numbers) {
        if let Some(beyond) = numbers.iter().find(|&&number| number >= declared.len()) {
            bail!("{place} has the label {beyond}, but names only {} classes; write it again", declared.len());
        }
        // Before names are looked up, since ImageNet has two classes called `crane`.
        if *declared == list.names {
            return Ok(numbers.clone());
        }
        names = numbers.iter().map(|&number| declared[number].clone()).collect();
    }
    let by_name = list.find_each(&names)?;
    let Some(unknown) = by_name.iter().position(Option::is_none) else {
        return Ok(by_name.into_iter().flatten().collect());
    };
    let agrees_with_names = |numbers: &Vec<usize>| {
        let agrees = |(&number, named): (&usize, &Option<usize>)| named.is_none_or(|class| class == number);
        numbers.iter().zip(&by_name).all(agrees)
    };
    let ClassList { names: classes, origin } = list;
    let Some(numbers) = numbers.filter(agrees_with_names) else {
        bail!(
            "the label `{}` in {place} is not among the classes of {origin} (the first is `{}`). Correct it, or give \
             --classes a file with one label a line, in the network's order",
            names[unknown],
            classes[0]
        );
    };
    if let Some(beyond) = numbers.iter().find(|&&number| number >= classes.len()) {
        bail!(
            "{place} has the label {beyond}, but {origin} has {} classes, and numbers count from 0. Correct the labels, \
             or name the classes as the labels do",
            classes.len()
        );
    }
    if collection.declared_names.is_some() {
        log::warn!(
            "{place} calls class {} `{}`, and {origin} calls it `{}`; labels are matched by their numbers",
            numbers[unknown],
            names[unknown],
            classes[numbers[unknown]]
        );
    }
    Ok(numbers)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn matched(labels: &str, declared: Option<&str>, classes: &str) -> Result<Vec<usize>> {
        let split = |text: &str| text.split(' ').map(String::from).collect::<Vec<_>>();
        let mut collection = Collection::new(Path::new("val.csv"));
        collection.labels = split(labels);
        collection.declared_names = declared.map(split);
        classes_of(&collection, &ClassList { names: split(classes), origin: "the list".into() })
    }

    #[test]
    fn names_come_before_numbers() {
        assert_eq!(matched("Bee ant", None, "ant bee").unwrap(), [1, 0]);
        assert_eq!(matched("2 10", None, "1 10 2").unwrap(), [2, 1]);
        assert_eq!(matched("2 0", None, "ant bee cat").unwrap(), [2, 0]);
        assert_eq!(matched("0 1", Some("bee ant"), "ant bee").unwrap(), [1, 0]);
        assert_eq!(matched("1 0", Some("crane crane"), "crane crane").unwrap(), [1, 0]);
    }

    #[test]
    fn labels_that_fit_neither_way_are_refused() {
        for (labels, declared, classes, cause) in [
            ("ant dog", None, "ant bee", "`dog` in val.csv is not among"),
            ("0 1", None, "1 2", "`0` in val.csv is not among"),
            ("1 2", None, "ant bee", "count from 0"),
            ("0 1", Some("bee dog"), "ant bee", "`dog` in val.csv is not among"),
            ("0 2", Some("ant bee"), "ant bee", "names only 2"),
        ] {
            let message = matched(labels, declared, classes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
