# A local task for lm-evaluation-harness: the likelihood of story.txt as one document.
task: story
dataset_path: text
dataset_kwargs:
  data_files:
    test: story.txt
  sample_by: document
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: text
metric_list:
  - metric: bits_per_byte
metadata:
  version: 1
