// What the page tells a newcomer. roles.py holds the rules of the roles.
const INTRODUCTION = data.subject === "image"
  ? "The model cuts an image into patches, and treats each as a token. An attention head lets each token (the query) look "
    + "at tokens (the keys) and take information from them. Choose a head to see where it looks and which heads feed it."
  : "The model reads text as tokens: words, or parts of words. An attention head lets each token (the query) look at "
    + "tokens (the keys) and take information from them. Choose a head to see what it does and which heads feed it.";

const PICTURE = "The picture is what the model saw after resizing and cropping, shown in grey. Warm colours mark the patches "
  + "that the query looks at. Patches are named by row and column. " + (data.subject === "image"
  ? "The class token is an extra token in which the model gathers a summary of the whole image."
  : "The tokens of the prompt stand under the picture. Only those after the image can look at it.");

const NO_SUCH_HEAD = "This layer has no such attention head.";

const PROBE = "Random tokens carry no meaning, so they show a head's habits apart from any text.";

const PROMOTING = "To promote a token is to make it likelier as the next one, by raising its logit directly. Early heads "
  + "mostly write for later heads, so the tokens that they promote can look random.";
const TRIVIAL = "A faint example says little: its query has few keys to choose from, or rests on the first token.";

// A score with no unit is a weight: the share of a query's attention, from 0 to 1.
const SCORES = {
  previous_token: { means: "attention to the token just before" },
  current_token: { means: "attention of a token to itself" },
  first_token: { means: "attention to the first token" },
  duplicate_token: { means: "attention to earlier copies of the same token" },
  prefix_matching: { means: "attention to what followed the same token earlier" },
  induction: { means: "attention to what followed the same token the last time" },
  max_weight: { means: "attention to the strongest key" },
  nearby_patches: { means: "attention to the eight patches around a patch" },
  image_share: { means: "attention of the words to the image" },
  entropy: { means: "how widely the attention is spread", unit: "nats" },
  distance: { means: "how far away the head looks", unit: "tokens" },
  spatial_distance: { means: "how far across the image the head looks", unit: "patches" },
};

// A sketch is a row of tokens. The last is the query, and `looks` gives its weight on the others.
const SENTENCE = ["The", "cat", "sat", "on", "a", "mat"];
const NAMES = ["Ada", "Byron", "wrote", "to", "Ada"];
const PATCHES = ["class", "patch", "patch", "patch", "patch"];
const HABITS = data.subject === "image" ? PATCHES : SENTENCE;
const LESSONS = {
  "previous-token": {
    short: "looks one token back",
    long: "A previous-token head looks at the token just before the query, whatever the words are. It leaves a note at each "
      + "token that says which token came before. Later heads read these notes; induction heads depend on them.",
    sketch: { tokens: SENTENCE, looks: { 4: 1 }, caption: "At “mat” it looks at “a”." },
  },
  duplicate: {
    short: "finds the same token earlier on",
    long: "A duplicate head looks at earlier copies of the query's own token. It tells later layers that this token has "
      + "come up before, and where.",
    sketch: { tokens: NAMES, looks: { 0: 1 }, caption: "At the second “Ada” it looks at the first." },
  },
  induction: {
    short: "continues what it has seen before",
    long: "An induction head continues a pattern. It finds where the query's token came up before, and looks at the token "
      + "that followed it. Many such heads then promote that token as the next one. This is how a model repeats a name "
      + "that it has only just read.",
    sketch: { tokens: NAMES, looks: { 1: 1 }, predicts: "Byron", caption: "“Byron” followed “Ada” before, so it may again." },
  },
  sink: {
    short: "rests on the first token",
    long: "A sink head puts most of its attention on the first token. Attention has to go somewhere, so this is often how a "
      + "head stays idle. Its examples show the places where it looks elsewhere, if there are any.",
    sketch: { tokens: HABITS, looks: { 0: 1, 2: 0.05 }, caption: "Whatever the query, it looks at the start." },
  },
  diffuse: {
    short: "spreads over many tokens",
    long: "A diffuse head spreads its attention over many tokens. It passes on an average of the context rather than any one "
      + "token.",
    sketch: { tokens: HABITS, looks: { ...HABITS.slice(1).map(() => 0.2) }, caption: "Every key gets a little." },
  },
  local: {
    short: "looks at the patches next to it",
    long: "A local head looks at the patches that touch the query's patch, much as a small convolution does. It can join "
      + "edges and textures that cross from one patch into the next.",
    sketch: { grid: true, caption: "The patch in the middle looks at its neighbours." },
  },
  "image-reading": {
    short: "brings the image to the words",
    long: "An image-reading head looks from the words of the prompt at the patches of the image. It carries what the model "
      + "has seen into what it will say.",
    sketch: { tokens: ["patch", "patch", "patch", "What", "is", "it"], looks: { 0: 0.2, 1: 0.6, 2: 0.2 }, caption: "A word looks at the image." },
  },
};

const COMPOSITION = {
  Q: { name: "Q-composition", means: "The earlier head shapes the later head's queries: what it searches for." },
  K: { name: "K-composition", means: "The earlier head shapes the later head's keys: which tokens match the search." },
  V: { name: "V-composition", means: "The earlier head shapes the later head's values: what it carries away." },
};
