# A generated seasonal series with gaps.
train: sample:series.csv
format: series
