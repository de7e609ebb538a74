apiVersion: v2
name: secateur
description: Keeps a ranking model cheap and accurate in production.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
