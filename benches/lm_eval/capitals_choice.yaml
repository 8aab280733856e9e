# Exercises log-likelihoods.
task: capitals_choice
dataset_path: json
dataset_kwargs:
  data_files: benches/lm_eval/capitals.jsonl
test_split: train
doc_to_text: "Q: What is the capital of {{country}}?\nA: The capital is"
output_type: multiple_choice
doc_to_choice: choices
doc_to_target: "{{choices.index(capital)}}"
metric_list:
  - metric: acc
  - metric: acc_norm
