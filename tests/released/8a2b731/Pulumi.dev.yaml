config:
  orgpipes:clientSecret:
    secure: v1:3zXHlj4wpVoRIa/o:PvrJEL1/S9xXn7IlO9Y20IwjCr76/Hp3pd7nYXOujebw1KeN0yBfQjmb9CBm7PVN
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
encryptionsalt: v1:2d6SXxpyWlM=:v1:SsnE4OoR85+7QnJQ:idu+qZns2U60Vnz0DP/Mpe68O0k37A==
