apiVersion: v2
name: forkling
description: A fleet of Forkling daemons behind one address. They run microVM sandboxes that pause, resume and fork.
type: application
version: 0.1.0
appVersion: "0.1.0"
# The preStop hook's sleep action is on by default from 1.30.
kubeVersion: ">=1.30.0-0"
