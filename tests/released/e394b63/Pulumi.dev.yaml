encryptionsalt: v1:C1u30OBKEnY=:v1:MgHf1vmH8tMEQUVz:IYAszc3s8APhvCgkbsjew+7XVmhuYQ==
config:
  orgpipes:clientSecret:
    secure: v1:Lnm+lxSOgHpBdCkl:kn1+HeN5mO9KChrFA/7SoA1beSHIuZimJEZLNoXRuqn1+CKnKoqtinfOM3ipvE9N
  orgpipes:orgs:
    '2':
      client: true
      clientPasswordVersion: 2
      extraQueues:
        - exchanges:
            - deliver
          name: cus.2.confirmed
      retryDelaySeconds: 60
  orgpipes:republisher:
    errorsTopic:
      create: true
    image: europe-west1-docker.pkg.dev/released-project/republisher/job:1
    ledger: true
    notificationChannels:
      - projects/released-project/notificationChannels/42
    operators:
      - group:oncall@example.org
    project: released-project
    region: europe-west1
    requestTopics:
      - create: true
        name: event-pers.push.request-publisher.tx.default
  orgpipes:vhost: released
