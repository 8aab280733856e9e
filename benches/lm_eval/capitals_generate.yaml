# Exercises generation with stop strings.
task: capitals_generate
dataset_path: json
dataset_kwargs:
  data_files: benches/lm_eval/capitals.jsonl
test_split: train
doc_to_text: "Q: What is the capital of {{country}}?\nA: The capital is"
output_type: generate_until
doc_to_target: " {{capital}}"
generation_kwargs:
  until: [".", ",", "\n"]
  max_gen_toks: 12
  do_sample: false
metric_list:
  - metric: exact_match
