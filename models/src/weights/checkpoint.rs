//! Matches a checkpoint's tensors with the names that a model asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use ingot_ir::Type;
use ingot_ir::plan::Part;
use rayon::prelude::*;

use super::files::stored_tensors;
use super::groups::{self, Groups};
use super::stored::Stored;
use super::viewed::Viewed;
use super::{View, stacked};

const EMBEDDINGS: &str = "embed_tokens.weight";
const GPT2_EMBEDDINGS: &str = "wte.weight";
const HEAD: &str = "lm_head.weight";

const WRAPPERS: [&str; 4] = ["model.", "language_model.", "transformer.", "decoder."];

/// Mixtral's modules, and what transformers 5 calls them.
const RENAMED: [(&str, &str); 4] = [
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

/// Buffers that some checkpoints store, and the scales of values that a plan may keep exact.
const EXTRA_SUFFIXES: [&str; 11] = [
    ".inv_freq",
    ".attn.bias",
    ".attn.masked_bias",
    ".weight_shape",
    ".input_scale",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
];
const VISION_PREFIXES: [&str; 4] = ["vision_tower.", "vision_model.", "visual.", "multi_modal_projector."];

pub struct Checkpoint {
    /// By [`key`].
    tensors: BTreeMap<String, Stored>,
    /// By the key of their module.
    groups: BTreeMap<String, Groups>,
    has_own_head: OnceLock<bool>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut tensors = BTreeMap::new();
        for tensor in stored_tensors(folder)?.into_iter().flat_map(stacked::separated) {
            let name = tensor.name.clone();
            if let Some(twin) = tensors.insert(key(&name), tensor) {
                bail!("the checkpoint has both `{}` and `{name}`, which name the same weight", twin.name);
            }
        }
        let groups = tensors.iter().filter(|(name, _)| groups::NAMES.contains(&leaf(name)));
        let groups = groups.map(|(name, tensor)| (parent(name).to_owned(), Groups::new(tensor))).collect();
        Ok(Self { tensors, groups, has_own_head: OnceLock::new() })
    }

    /// The tensor for a part with rows of type `ty`. Only a cache's scale may have none.
    pub fn find(&self, part: &Part, ty: Type) -> Result<Option<Viewed<'_>>> {
        let (full_name, view) = View::parse(&part.name);
        let name = &key(full_name);
        let is_sorted = matches!(view, View::Sorted(_) | View::GroupOrder);
        let order = is_sorted.then(|| self.groups(name)?.order(ty.cols)).transpose()?;
        let viewed = |tensor| Viewed::new(tensor, view, part.rows, ty, order);
        if view == View::CacheScale {
            return self.cache_scale(name).map(viewed).transpose();
        }
        // Tied embeddings may be stored under either name.
        let stand_in = || self.tensors.get(HEAD).filter(|_| name == EMBEDDINGS);
        let tensor = self.tensors.get(name).or_else(stand_in);
        let tensor = tensor.with_context(|| format!("the checkpoint has no tensor `{full_name}`"))?;
        viewed(tensor).map(Some)
    }

    /// The tensor beside this one that says which group each column is in.
    fn groups(&self, name: &str) -> Result<&Groups> {
        let found = self.groups.get(parent(name));
        found.with_context(|| format!("the checkpoint has no `g_idx` beside `{name}`"))
    }

    /// How many scales a row of this module has. Their shape is checked against the config.
    fn group_count(&self, module: &str) -> Option<usize> {
        let shape = |leaf| self.tensors.get(&format!("{module}.{leaf}")).map(|scales| &scales.shape);
        shape("scales").and_then(|shape| shape.first()).or_else(|| shape("weight_scale")?.last()).copied()
    }

    /// Projections of one input permute it once, by the groups of one of them, which is `wanted`. Returns the
    /// name of this tensor's own groups, if they are the same.
    fn shared_groups(&self, name: &str, wanted: &BTreeSet<String>) -> Result<String> {
        let (own, outer) = (&self.groups(name)?.tensor, parent(parent(name)));
        let siblings = wanted.range(outer.to_owned()..).take_while(|other| other.starts_with(outer));
        let is_same = |other: &Stored| other.shape == own.shape && other.bytes() == own.bytes();
        ensure!(
            siblings.filter_map(|other| self.tensors.get(other)).any(is_same),
            "`{}` differs from that of another projection of the same input",
            own.name
        );
        Ok(key(&own.name))
    }

    /// `name` is that of attention's own `k_scale` or `v_scale`.
    fn cache_scale(&self, name: &str) -> Option<&Stored> {
        let (attention, own) = name.rsplit_once('.')?;
        let projection = own.replace("scale", "proj");
        let names =
            [own.to_owned(), format!("{projection}.{own}"), format!("attn.{own}"), "kv_scale".to_owned()];
        names.iter().find_map(|name| self.tensors.get(&format!("{attention}.{name}")))
    }

    /// Checks that these parts, each with its rows' type, are all that the checkpoint holds.
    pub fn check(&self, parts: impl Iterator<Item = (Part, Type)>) -> Result<()> {
        let (mut wanted, mut sorted) = (BTreeSet::new(), Vec::new());
        for (part, ty) in parts {
            self.find(&part, ty)?;
            let (name, view) = View::parse(&part.name);
            sorted.extend(matches!(view, View::Sorted(_)).then(|| key(name)));
            wanted.insert(key(name));
        }
        self.groups.iter().try_for_each(|(module, groups)| groups.check(self.group_count(module)))?;
        let shared: Vec<String> =
            sorted.iter().map(|name| self.shared_groups(name, &wanted)).collect::<Result<_>>()?;
        wanted.extend(shared);
        if wanted.contains(EMBEDDINGS) {
            let is_tied = wanted.insert(HEAD.to_owned());
            ensure!(
                is_tied || self.tensors.contains_key(EMBEDDINGS),
                "the checkpoint has no tensor `{EMBEDDINGS}`, and the model does not tie it to `{HEAD}`"
            );
            ensure!(
                !(is_tied && self.has_own_head()),
                "the model was compiled with tied embeddings, but the checkpoint's `{HEAD}` differs from \
                 them; set `tie_word_embeddings` to false in config.json and compile again"
            );
        }
        let mut surplus =
            self.tensors.iter().filter(|(name, _)| !wanted.contains(name.as_str()) && !is_extra(name));
        surplus.try_for_each(|(_, tensor)| check_neutral(tensor))
    }

    pub fn has_own_head(&self) -> bool {
        const CHUNK_BYTES: usize = 1 << 20;
        let [Some(head), Some(table)] = [HEAD, EMBEDDINGS].map(|name| self.tensors.get(name)) else {
            return false;
        };
        let [head, table] = [head, table].map(|tensor| tensor.bytes().par_chunks(CHUNK_BYTES));
        *self.has_own_head.get_or_init(|| head.len() != table.len() || head.zip(table).any(|(a, b)| a != b))
    }
}

fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

fn leaf(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, leaf)| leaf)
}

/// One spelling of a tensor's name.
fn key(name: &str) -> String {
    RENAMED.iter().fold(unwrapped(name).to_owned(), |name, (old, new)| name.replace(old, new))
}

/// A name without the modules that checkpoints may or may not nest it in.
pub fn unwrapped(mut name: &str) -> &str {
    while let Some(inner) = WRAPPERS.iter().find_map(|wrapper| name.strip_prefix(wrapper)) {
        name = inner;
    }
    if name == GPT2_EMBEDDINGS { EMBEDDINGS } else { name }
}

fn is_extra(name: &str) -> bool {
    EXTRA_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
        || VISION_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// Quantisers also store tensors that their config implies. One that says something else would change results.
fn check_neutral(tensor: &Stored) -> Result<()> {
    let (name, bytes) = (&tensor.name, tensor.bytes());
    let is_all = |value: u8| bytes.iter().all(|&byte| byte == value);
    match leaf(name) {
        "bias" | "input_zero_point" if is_all(0) => {}
        // The middle code is stored as 8, as 7, or as a signed 0, and not always as the config's label says.
        "qzeros" | "weight_zero_point" => ensure!(
            is_all(0x88) || is_all(0x77) || (is_all(0) && !name.ends_with("qzeros")),
            "the config says that quantisation is symmetric, but `{name}` says otherwise"
        ),
        leaf if groups::NAMES.contains(&leaf) => ensure!(
            groups::of_each_column(tensor).is_sorted(),
            "`{name}` scatters its groups, although the config says that none does"
        ),
        _ => bail!("the model has no use for the checkpoint's tensor `{name}`"),
    }
    Ok(())
}
