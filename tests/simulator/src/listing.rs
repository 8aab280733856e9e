//! Says where a line of PTX is, and which CUDA it came from.

pub struct Listing(String);

impl Listing {
    pub fn new(text: &str) -> Self {
        Self(text.to_owned())
    }

    /// Where the stand-in for NVRTC kept it.
    pub fn file(&self) -> &str {
        self.0.lines().next().and_then(|line| line.strip_prefix("// ")).unwrap_or("PTX")
    }

    pub fn describe(&self, line: usize) -> String {
        let lines = Vec::from_iter(self.0.lines().take(line).map(str::trim));
        let text = Vec::from_iter(lines[line - 1].split_whitespace()).join(" ");
        let mut description = format!("{}:{line} `{text:.120}`", self.file());

        // `.loc FILE LINE COLUMN` ends with the place of the call if it is inlined, which has its own above.
        let mut wanted = "";
        for location in lines.iter().rev().filter_map(|line| line.strip_prefix(".loc")) {
            let place = location.split(',').next().unwrap_or_default().trim();
            let [file, line, _] = Vec::from_iter(place.split_whitespace())[..] else { continue };
            if wanted.is_empty() || place == wanted {
                description += &format!(" < {}:{line}", self.source_file(file).unwrap_or(file));
                let Some((_, caller)) = location.split_once("inlined_at") else { break };
                wanted = caller.trim();
            }
        }
        description
    }

    fn source_file(&self, number: &str) -> Option<&str> {
        let mut files = self.0.lines().filter_map(|line| line.trim().strip_prefix(".file")?.split_once('"'));
        let (_, name) = files.find(|(index, _)| index.trim() == number)?;
        name.split('"').next()?.rsplit('/').next()
    }
}
