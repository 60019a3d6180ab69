# A local trackio dashboard.
kind: trackio
